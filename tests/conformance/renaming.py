"""Makes an engine's class look as it would in a release that had renamed one of its fields."""

import inspect


def rename_field(monkeypatch, kind, name):
    for base in kind.__mro__[:-1]:
        if name in inspect.get_annotations(base):
            monkeypatch.delitem(base.__annotations__, name)
        if name in vars(base):
            monkeypatch.delattr(base, name)
        if inspect.isfunction(create := inspect.unwrap(vars(base).get("__init__", len))):
            names = tuple("moved" if one == name else one for one in create.__code__.co_names)
            monkeypatch.setattr(create, "__code__", create.__code__.replace(co_names=names))
