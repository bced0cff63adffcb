"""A mypy plugin: a `Kernel` has one signature, in which each device has its own type of array.

The NumPy form states the signature. Python's types cannot say "the same, with another type for each array".
"""

from collections.abc import Callable

from mypy.nodes import TypeInfo
from mypy.plugin import MethodContext, MethodSigContext, Plugin
from mypy.subtypes import find_member, is_subtype
from mypy.type_visitor import TypeTranslator
from mypy.types import AnyType, CallableType, Instance, Type, TypeAliasType, TypeOfAny, TypeVarType, get_proper_type

_KERNEL = "fastnn.core.backend.Kernel"
_ARRAY, _NUMPY, _DEVICE = "fastnn.core.backend.Array", "numpy.ndarray", "fastnn.cuda.array.DeviceArray"
_ARRAY_OF_FORM = {f"{_KERNEL}.cuda": _DEVICE, f"{_KERNEL}.composite": _ARRAY}


class _WithArrays(TypeTranslator):
    """Puts `array` in the place of every array within a type."""

    def __init__(self, array: Type) -> None:
        super().__init__()
        self.array = array

    def visit_instance(self, t: Instance) -> Type:
        return self.array if t.type.fullname in (_ARRAY, _NUMPY) else super().visit_instance(t)

    def visit_type_alias_type(self, t: TypeAliasType) -> Type:
        return t if t.is_recursive else get_proper_type(t).accept(self)


class KernelPlugin(Plugin):
    def get_method_signature_hook(self, fullname: str) -> Callable[[MethodSigContext], CallableType] | None:
        return self._call if fullname == f"{_KERNEL}.__call__" else None

    def get_method_hook(self, fullname: str) -> Callable[[MethodContext], Type] | None:
        return (lambda ctx: self._check_form(ctx, _ARRAY_OF_FORM[fullname])) if fullname in _ARRAY_OF_FORM else None

    def _call(self, ctx: MethodSigContext) -> CallableType:
        """A call takes any arrays, and returns arrays of its first argument's type."""
        first = get_proper_type(ctx.api.get_expression_type(ctx.args[0][0])) if ctx.args and ctx.args[0] else None
        returned = first if isinstance(first, TypeVarType) else self._named(_ARRAY)
        if isinstance(first, Instance) and first.type.fullname in (_NUMPY, _DEVICE):
            returned = self._named(first.type.fullname)
        return self._translated(ctx.default_signature, self._named(_ARRAY), returned)

    def _check_form(self, ctx: MethodContext, array: str) -> Type:
        kernel, form = ctx.type, ctx.arg_types[0][0]
        call = find_member("__call__", kernel, kernel)
        wanted = self._translated(get_proper_type(call), self._named(array), self._named(array))
        if not is_subtype(form, wanted, ignore_pos_arg_names=True):
            ctx.api.fail(f"This form does not have its kernel's signature, {wanted}", ctx.context)
        return ctx.default_return_type

    def _translated(self, signature: CallableType, given: Type, returned: Type) -> CallableType:
        return signature.copy_modified(
            arg_types=[each.accept(_WithArrays(given)) for each in signature.arg_types],
            ret_type=signature.ret_type.accept(_WithArrays(returned)),
        )

    def _named(self, fullname: str) -> Instance:
        symbol = self.lookup_fully_qualified(fullname)
        assert symbol and isinstance(symbol.node, TypeInfo), f"import {fullname} in a file that uses it"
        return Instance(symbol.node, [AnyType(TypeOfAny.special_form)] * len(symbol.node.type_vars))


def plugin(version: str) -> type[Plugin]:
    return KernelPlugin
