"""The base of every model that users write, and the messages for invalid fields."""

import json
import re
import typing
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cache
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    GetJsonSchemaHandler,
    ValidationError,
)
from pydantic import model_validator as validator
from pydantic.alias_generators import to_camel
from pydantic_core import CoreSchema, ErrorDetails

from paceline.api.quantities import parse_quantity
from paceline.errors import FieldError

GPU = "nvidia.com/gpu"
MAX_DEPTH = 64
TOO_DEEP = f"nested deeper than the limit of {MAX_DEPTH} levels"


class Model(BaseModel):
    model_config = ConfigDict(
        alias_generator=to_camel, extra="forbid", frozen=True, strict=True, defer_build=True
    )
    ignored_keys: ClassVar[tuple[str, ...]] = ()  # which a server adds

    @validator(mode="before")
    @classmethod
    def _drop_ignored_and_empty_keys(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        known = {field.alias for field in cls.model_fields.values()}
        return {
            key: value
            for key, value in data.items()
            if key not in cls.ignored_keys and (value is not None or key not in known)
        }

    def dump(self) -> dict[str, Any]:
        return self.model_dump(by_alias=True, exclude_none=True)


@dataclass(frozen=True)
class _Matching(AfterValidator):
    """Shows its pattern and its rule in the JSON schema, from which the CRD is made."""

    pattern: str
    rule: str

    def __get_pydantic_json_schema__(
        self, schema: CoreSchema, handler: GetJsonSchemaHandler
    ) -> dict[str, Any]:
        return handler(schema) | {"pattern": f"^(?:{self.pattern})$", "patternRule": self.rule}


def matching(pattern: str, rule: str) -> AfterValidator:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError(f"{_show(text)} is not allowed: {rule}")
        return text

    return _Matching(check, pattern, rule)


def _check_quantity(value: Any) -> Any:
    parse_quantity(value)
    return value


def check_resources(resources: dict[str, Any]) -> dict[str, Any]:
    for name, amount in resources.items():
        if not re.fullmatch(
            r"cpu|memory|ephemeral-storage|hugepages-\w+|[a-z0-9.-]+/[\w.-]+", name
        ):
            close = get_close_matches(name.lower(), ["cpu", "memory", "ephemeral-storage"], 1)
            hint = GPU if "gpu" in name.lower() else close[0] if close else f"cpu, memory or {GPU}"
            raise FieldError((name,), f"unknown resource; did you mean {hint}?")
        if "/" in name and parse_quantity(amount) != parse_quantity(amount).to_integral_value():
            raise FieldError((name,), f"must be a whole number, not {amount}")
    return resources


def check_depth(value: dict[str, Any]) -> dict[str, Any]:
    """Refuses deep nesting. An API server allows more levels than Python's stack can hold."""
    level: list[Any] = [value]
    for _ in range(MAX_DEPTH + 1):
        inner = (each.values() if isinstance(each, dict) else each for each in level)
        if not (level := [v for values in inner for v in values if isinstance(v, dict | list)]):
            return value
    raise FieldError((), TOO_DEEP)


Text = Annotated[str, matching(r"[^\0]*", "a process cannot be given a NUL character")]
VariableName = Annotated[
    str, matching(r"[^=\0\s]+", "an environment variable's name has no spaces and no =")
]
NonNegative = Annotated[int, Field(ge=0, le=2**31 - 1)]
Positive = Annotated[int, Field(ge=1, le=2**31 - 1)]
Priority = Annotated[int, Field(ge=-(2**31), le=2**31 - 1)]
Quantity = Annotated[str | int | float, BeforeValidator(_check_quantity)]
Resources = Annotated[dict[str, Quantity], AfterValidator(check_resources)]

M = TypeVar("M", bound=BaseModel)


def field_names(model: type[BaseModel]) -> list[str]:
    """Returns the names of the fields, as a file spells them."""
    return [field.alias or name for name, field in model.model_fields.items()]


def problems(model: type[BaseModel], error: ValidationError) -> list[FieldError]:
    return [_explain(model, details) for details in error.errors()]


def load(model: type[M], data: Any, at: tuple[str | int, ...] = ()) -> M:
    """Returns the data as a model. Raises the first problem as a FieldError below `at`."""
    try:
        return model.model_validate(data)
    except ValidationError as error:
        first = problems(model, error)[0]
        raise FieldError((*at, *first.path), first.problem) from None


def _show(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False, default=str)
    text = text.encode(errors="backslashreplace").decode()  # a command line need not be UTF-8
    return text if len(text) <= 80 else text[:77] + "..."


def _explain(model: type[BaseModel], details: ErrorDetails) -> FieldError:
    path = tuple(part for part in details["loc"] if part != "[key]")
    kind, value, context = details["type"], details["input"], details.get("ctx", {})
    if isinstance(cause := context.get("error"), FieldError):
        return FieldError((*path, *cause.path), cause.problem)
    if kind == "extra_forbidden":
        return FieldError(path, _unknown_field(model, path))
    if kind == "literal_error":
        options = re.findall(r"'([^']*)'", context["expected"])
        close = _closest(str(value), options)
        hint = f"; did you mean {close}?" if close else ""
        return FieldError(path, f"must be {' or '.join(options)}, not {_show(value)}{hint}")
    if kind.endswith("_type"):
        return FieldError(path, _wrong_type(kind, value))
    wording = {
        "missing": "this field is required; add it",
        "value_error": str(cause),
        "greater_than_equal": f"must be at least {context.get('ge')}, not {_show(value)}",
        "greater_than": f"must be more than {context.get('gt')}, not {_show(value)}",
        "less_than_equal": f"must be at most {context.get('le')}, not {_show(value)}",
        "too_long": f"has more than the limit of {context.get('max_length')} entries",
        "string_too_long": f"has more than the limit of {context.get('max_length')} characters",
        "too_short": "must not be empty",
        "string_too_short": "must not be empty",
    }
    return FieldError(path, wording.get(kind, details["msg"]))


def _wrong_type(kind: str, value: Any) -> str:
    wanted, fix = "a mapping of fields", "check the indentation"
    if kind == "string_type":
        wanted = "text"
        fix = 'write "" for empty text' if value is None else "put it in quotes"
    elif kind in ("int_type", "float_type", "bool_type"):
        wanted = {"int": "a whole number", "flo": "a number", "boo": "true or false"}[kind[:3]]
        quoted = isinstance(value, str) and re.fullmatch(r"(?i)-?[0-9.]+|true|false", value)
        fix = "remove the quotes" if quoted else ""
    elif kind == "list_type":
        wanted = "a list"
        fix = f"write {_show(value.split())}" if isinstance(value, str) else "write it as [a, b]"
    elif isinstance(value, list):
        fix = "write NAME: VALUE lines, without dashes"
    found = {dict: "a mapping", list: "a list", type(None): "empty"}.get(type(value), _show(value))
    return f"must be {wanted}, not {found}" + (f"; {fix}" if fix else "")


def _closest(word: str, options: list[str]) -> str | None:
    folded = {option.lower(): option for option in options}
    close = get_close_matches(re.sub(r"[-_\s]", "", word.lower()), list(folded), 1)
    return folded[close[0]] if close else None


@cache
def _fields(model: type[BaseModel], at: tuple[str, ...] = ()) -> dict[tuple[str, ...], list[str]]:
    """Returns the fields allowed at each path; `*` stands for any key."""
    found = {at: field_names(model)}
    for alias, field in zip(found[at], model.model_fields.values(), strict=True):
        keyed = ("*",) if typing.get_origin(field.annotation) in (dict, list) else ()
        for inner in (field.annotation, *typing.get_args(field.annotation)):
            if isinstance(inner, type) and issubclass(inner, BaseModel):
                found |= _fields(inner, (*at, alias, *keyed))
    return found


def _unknown_field(model: type[BaseModel], path: tuple[str | int, ...]) -> str:
    *parents, name = path
    allowed = _fields(model)
    here = next(
        fields
        for at, fields in allowed.items()
        if len(at) == len(parents) and all(a in ("*", p) for a, p in zip(at, parents, strict=True))
    )
    if not str(name).isascii():
        return f"unknown field; it contains a character that is not ASCII, so retype it: {name!a}"
    if homes := [
        ".".join(at) or "the top level" for at, fields in allowed.items() if name in fields
    ]:
        return f"unknown field here; it belongs under {homes[0].replace('*', 'NAME')}"
    close = _closest(str(name), here)
    return "unknown field; " + (f"did you mean {close}?" if close else f"use {', '.join(here)}")
