"""What `followd demo` runs. The files in `examples` are links to the repository's examples."""
