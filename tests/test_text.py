"""Errors point at the user's own line."""

import pytest

from followd.text import explain, locate


@pytest.mark.parametrize("module", ["handlers", "followd_handlers", "sqlalchemy_models"])
def test_a_users_module_may_begin_like_a_librarys(module):
    namespace = {"__name__": module}
    exec(compile("def bill(): raise KeyError", f"{module}.py", "exec"), namespace)
    with pytest.raises(KeyError) as caught:
        namespace["bill"]()
    assert explain(caught.value) == f"KeyError (at {module}.py:1 in bill)"
    assert locate(caught.value).startswith(f"KeyError at {module}.py:1 in bill")
