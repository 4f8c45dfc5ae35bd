"""Makes an engine's class look as it would in a release that had renamed one of its fields."""

import inspect


def rename_field(monkeypatch, kind, name):
    for base in kind.__mro__[:-1]:
        if name in inspect.get_annotations(base):
            monkeypatch.delitem(base.__annotations__, name)
        if name in vars(base):
            monkeypatch.setattr(base, "moved", vars(base)[name], raising=False)
            monkeypatch.delattr(base, name)
        for method in map(inspect.unwrap, filter(inspect.isfunction, vars(base).values())):
            names = tuple("moved" if one == name else one for one in method.__code__.co_names)
            monkeypatch.setattr(method, "__code__", method.__code__.replace(co_names=names))
