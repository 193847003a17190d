"""What `followd demo` runs.

`examples` is a link to the repository's folder. Links to single files would not do: an sdist keeps
those as links, which then dangle.
"""
