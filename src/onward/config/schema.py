"""How a setting says what it is, and the one message for a value that does not fit."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from enum import Enum
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Never, Self, get_args

from pydantic import BaseModel, ConfigDict, TypeAdapter, ValidationError, field_validator
from pydantic.fields import FieldInfo

from onward.config.tree import Tree
from onward.engine.errors import UserError, suggest

CLASS_KEYS = ("_target_", "_task_", "_predictor_")
AUTO: Any = "auto"
if TYPE_CHECKING:
    Auto = Never  # every `auto` is resolved before it is read, so `int | Auto` reads as an int
    Null = Never  # a null that means `auto`
else:
    Auto, Null = Literal["auto"], None


class Mark(Enum):
    """Goes into a field's `Annotated`. On a section, it covers every key inside."""

    PATH = "taken as the shell gave it, and stored as an absolute path"
    HARMLESS = "a resume may change it and still reach the same bits"
    FIXED = "a resume cannot change it"
    PER_MACHINE = "if it is `auto`, every launch chooses it again"
    SOURCE = "says where the data is, so eval clears it when given another data.root"


PATH, HARMLESS, FIXED, PER_MACHINE, SOURCE = Mark


@dataclass(frozen=True)
class Decides:
    """A mark: when a resume changes this setting, these `auto`s are resolved again."""

    keys: tuple[str, ...]


class Section(BaseModel):
    """A frozen group of settings. A field's default is for settings that lack the key."""

    # Unknown keys are kept, because a stored run may have them. See `unknown_keys`.
    model_config = ConfigDict(
        frozen=True, strict=True, extra="allow", allow_inf_nan=False, defer_build=True
    )
    is_open: ClassVar[bool] = False
    """An open section holds a constructor's arguments: any key, and only the keys given."""

    @classmethod
    def parse(cls, tree: Tree) -> Self:
        try:
            return cls.model_validate(tree.values)
        except ValidationError as error:
            raise _refusal(cls, tree, error) from None

    @classmethod
    def walk(cls, prefix: str = "") -> Iterator[tuple[str, FieldInfo, type["Section"]]]:
        """Every field at any depth: its dotted key, itself, and the section that has it."""
        for name, field in cls.model_fields.items():
            key = prefix + (field.alias or name)
            yield key, field, cls
            kinds: Any = get_args(field.annotation) or [field.annotation]
            for kind in kinds:
                if Section in getattr(kind, "__mro__", ()):
                    yield from kind.walk(f"{key}.")

    @classmethod
    def marked(cls, mark: Mark) -> list[str]:
        return [key for key, field, _ in cls.walk() if mark in field.metadata]

    @classmethod
    def is_optional(cls, field: FieldInfo) -> bool:
        """Whether the key is left out unless it was given: an argument, or a class's name."""
        return cls.is_open or (field.alias in CLASS_KEYS and field.default is None)

    def to_dict(self) -> dict[str, Any]:
        values = {
            field.alias or name: getattr(self, name)
            for name, field in type(self).model_fields.items()
            if name in self.model_fields_set or not self.is_optional(field)
        }
        plain = {k: v.to_dict() if isinstance(v, Section) else v for k, v in values.items()}
        return Tree(plain | (self.model_extra or {})).values

    def to_tree(self) -> Tree:
        return Tree(self.to_dict())

    def updated(self, values: Mapping[str, Any]) -> Self:
        """A checked copy, with these values under their dotted keys."""
        tree = self.to_tree()
        for key, value in values.items():
            tree[key] = value
        return self.parse(tree)

    def extra_arguments(self) -> Collection[str]:
        """The keys that are allowed beside the fields."""
        return self.model_extra or () if self.is_open else ()

    def constructor_node(self) -> dict[str, Any]:
        """The `_target_`, with the keys that it has arguments for."""
        taken = {"_target_", *self.extra_arguments()}
        return {key: value for key, value in self.to_dict().items() if key in taken}

    def unknown_keys(self) -> list[str]:
        keys = [key for key in self.model_extra or () if key not in self.extra_arguments()]
        for name, part in vars(self).items():
            if isinstance(part, Section):
                keys += [f"{name}.{key}" for key in part.unknown_keys()]
        return keys

    @field_validator("*", mode="wrap")
    @classmethod
    def _keep_whole_numbers(cls, value: Any, check: Any) -> Any:
        """16 is not turned into 16.0, as checkpoints hold settings as they were typed."""
        checked = check(value)
        return value if type(value) is int else checked


def accepted(field: FieldInfo) -> str:
    """The values that a setting takes, in words."""
    return " or ".join(map(_in_words, _options(field)))


def _options(field: Any) -> list[dict[str, Any]]:
    described = TypeAdapter(Annotated[field.annotation, None, *field.metadata]).json_schema()
    return described.get("anyOf", [described])


def _refusal(schema: type[Section], tree: Tree, error: ValidationError) -> UserError:
    fields = {key: field for key, field, _ in schema.walk()}
    keys = []
    for problem in error.errors():
        key = ""
        for part in problem["loc"]:  # which also names the members of a union
            key = inner if (inner := f"{key}.{part}".lstrip(".")) in fields else key
        keys.append(key)
    key = max(keys, key=lambda key: key.count("."))
    if not tree.get(key.rpartition(".")[0] or key) and key not in tree:
        group = key.partition(".")[0]
        return UserError(f"There are no {group} settings.", "`onward train --help` lists them.")
    options, wording = _options(fields[key]), f"It takes {accepted(fields[key])}."
    if key not in tree:
        return UserError(f"{key} is missing.", wording)
    choices = [choice for option in options for choice in _choices(option)]
    guess = suggest(tree[key], choices).partition("Choose")[0]
    return UserError(f"{key}={tree[key]} is not possible.", guess + wording)


def _choices(option: dict[str, Any]) -> list[Any]:
    return [option["const"]] if "const" in option else option.get("enum", [])


def _in_words(option: dict[str, Any]) -> str:
    """One option of a JSON schema."""
    if choices := _choices(option):
        return ", ".join(map(str, choices))
    if "description" in option or "type" not in option:
        return option.get("description", "a group of settings")
    if option["type"] == "integer" and "exclusiveMinimum" in option:
        return f"a whole number from {option['exclusiveMinimum'] + 1} up"
    kinds = {"integer": "a whole number", "number": "a number", "boolean": "true or false"}
    kinds |= {"string": "text", "array": "a list", "object": "a group of settings", "null": "null"}
    limits = {"minimum": "from", "exclusiveMinimum": "above"}
    limits |= {"maximum": "up to", "exclusiveMaximum": "and below"}
    words = [f"{word} {option[limit]:.10g}" for limit, word in limits.items() if limit in option]
    if len(words) == 1 and "minimum" in option:
        words.append("up")
    return " ".join([kinds[option["type"]], *words])
