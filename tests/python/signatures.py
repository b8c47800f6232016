"""Parameter lists as comparable text: names, kinds and defaults, without annotations."""

import ast
import inspect
import re


def of_definition(function):
    """`function` is the syntax tree of a `def`."""
    arguments = function.args
    for each in ast.walk(arguments):
        if isinstance(each, ast.arg):
            each.annotation = None
    # Callers cannot use these names.
    for index, each in enumerate(arguments.posonlyargs):
        each.arg = f"_{index}"
    return ast.unparse(arguments)


def of_text(parameters):
    return of_definition(ast.parse(f"def f({parameters}): pass").body[0])


def _of_nanobind(text, defaults):
    text = re.sub(r"\\(\d+)", lambda number: repr(defaults[int(number[1])]), text)
    return of_definition(ast.parse(text + ": pass").body[0])


def of_callable(target):
    """One for each overload of a function of the extension, of torch.ops, or of Python."""
    if hasattr(target, "__nb_signature__"):
        return [_of_nanobind(text, defaults) for text, _, defaults in target.__nb_signature__]
    if hasattr(target, "overloads"):
        from torch._library.custom_ops import OPDEFS

        target = OPDEFS[target._qualified_op_name]._init_fn
    parameters = inspect.signature(target).parameters.values()
    plain = [each.replace(annotation=each.empty) for each in parameters]
    return [of_text(str(inspect.Signature(plain))[1:-1])]


def check(block):
    """Each statement, such as `st.dot(x, y)`, must be the whole signature of what it names."""
    import slantile

    names = {"slantile": slantile, "st": slantile}
    if "torch" in block:
        import torch

        import slantile.torch

        names["torch"] = torch
    for statement in re.split(r"\n(?=[A-Za-z])", block.strip()):
        name, parameters = re.sub(r"#.*", "", statement).strip().removesuffix(")").split("(", 1)
        real = of_callable(eval(name, names))
        assert of_text(parameters) in real, f"{name} takes ({real[0]})"
