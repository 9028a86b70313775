"""Pins the public names and signatures. Programs depend on them: `public_api.txt` may gain lines, and a line
may gain optional arguments, but nothing may go. To rewrite the file, run this one."""

import ast
import inspect
import typing
from pathlib import Path

import pytest

import tfrnnpolicy as trp

PINNED = Path(__file__).with_name("public_api.txt")


def signature(function):
    """Names, kinds and which arguments are optional. Defaults are left out, since tuning may move them."""
    found = inspect.signature(function)
    parameters = [
        p.replace(annotation=p.empty, default=p.empty if p.default is p.empty else ...)
        for p in found.parameters.values()
        if p.name != "self"
    ]
    return str(inspect.Signature(parameters)).replace("Ellipsis", "...")


def describe(owner, prefix):
    for name in sorted(owner.__all__):
        value, path = getattr(owner, name), f"{prefix}.{name}"
        if inspect.ismodule(value):
            yield from describe(value, path)
        elif typing.get_origin(value):  # a type alias
            yield path
        elif not inspect.isclass(value):
            yield path + signature(value)
        else:
            yield path + (str(value._fields) if issubclass(value, tuple) else signature(value.__init__))
            ours = [base for base in value.__mro__ if base.__module__.startswith("tfrnnpolicy")]
            for member in sorted({key for base in ours for key in vars(base) if not key.startswith("_")}):
                found = getattr(value, member)
                is_method = inspect.isroutine(found) and callable(found)
                yield f"{path}.{member}{signature(found) if is_method else ''}"


def test_the_public_surface_is_the_pinned_one():
    assert list(describe(trp, "trp")) == PINNED.read_text().splitlines()


def calls(lines):
    """By name, a signature's positional arguments, its required ones and all of them."""
    found = {}
    for name, _, listed in (line.partition("(") for line in lines):
        given = ast.parse(f"def f({listed or ')'}: ...".replace("'", "")).body[0].args
        positional = [one.arg for one in given.args]
        required = positional[: len(positional) - len(given.defaults)]
        required += [one.arg for one, default in zip(given.kwonlyargs, given.kw_defaults) if default is None]
        found[name] = positional, set(required), {*positional, *(one.arg for one in given.kwonlyargs)}
    return found


@pytest.mark.parametrize(
    "release", sorted(PINNED.parent.glob("stored/*/public_api.txt")), ids=lambda p: p.parent.name
)
def test_every_call_of_a_release_still_fits(release):
    now = calls(describe(trp, "trp"))
    for name, (positional, required, every) in calls(release.read_text().splitlines()).items():
        assert now[name][0][: len(positional)] == positional, name
        assert now[name][1] <= required and now[name][2] >= every, name


if __name__ == "__main__":
    PINNED.write_text("\n".join(describe(trp, "trp")) + "\n")
