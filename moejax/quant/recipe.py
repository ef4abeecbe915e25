"""Quantization recipes, which select the weights to quantize and a scheme for each."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from moejax.errors import MoejaxError
from moejax.quant.scheme import MXFP4, SUPPORTED_BITS, Scheme
from moejax.utils.validation import NonNegativeInt, validate_mapping

# Patterns for the components of a model, which cover the weight names of every format.
# A weight belongs to the first component that matches.
_COMPONENT_PATTERNS = {
    "audio": "audio|multi_modal_projector",
    "vision": r"vision|visual|^(?:v|mm)\.",
    "lm_head": r"lm_head|unembed|^output\.",
    "embed": r"embed|token_embd|\bwte\b",
    "router": r"router|ffn_gate_inp|mlp\.gate\.",
    "experts": r"experts|_exps|mlp[12]_weight|put_linear|switch_mlp",
    "attention": "attn|attention",
}
_DECODER_COMPONENTS = ("experts", "attention")
_PLAN_COMPONENTS = (*_COMPONENT_PATTERNS, "decoder")
_PLAN_SCHEME_PATTERN = re.compile(
    r"w(?P<bits>\d{1,2})(?:/g(?P<group_size>\d{1,6}))?(?:/(?P<symmetry>a?sym))?|mxfp4"
)
_DEFAULT_GROUP_SIZE = 64

_RECIPE_KEYS: dict[str, Any] = {
    "name": str | None,
    "mode": str | None,
    "rules": tuple[Any, ...] | None,
    "drop_prefixes": tuple[Any, ...] | None,
    "memory_budget_bytes": NonNegativeInt | None,
    "runtime_reserve_floor_bytes": NonNegativeInt | None,
    "description": str | None,
    "source_repo": str | None,
    "source_revision": str | None,
}
_RULE_KEYS: dict[str, Any] = {
    "name": str | None,
    "pattern": str | None,
    "bits": NonNegativeInt,
    "group_size": NonNegativeInt,
    "mode": str | None,
    "symmetric": bool,
    "description": str | None,
}


class Rule(NamedTuple):
    """Assigns `scheme` to the weights whose names contain a match of `pattern`."""

    name: str
    pattern: re.Pattern
    scheme: Scheme


@dataclasses.dataclass(frozen=True)
class Recipe:
    """A validated quantization recipe.

    Attributes:
        definition: The recipe's JSON object.
        rules: The parsed rules. The first rule that matches a weight applies to it.
    """

    definition: Mapping[str, Any]
    rules: tuple[Rule, ...] = dataclasses.field(repr=False)

    @classmethod
    def from_dict(cls, definition: Mapping[str, Any]) -> Recipe:
        """Parses a recipe's JSON object, or a dry run's report, which contains a recipe.

        Raises:
            MoejaxError: If a key is unknown or missing, or a value is invalid.
        """
        if isinstance(definition.get("plan"), str):
            return cls.from_plan(definition["plan"])
        if isinstance(definition.get("recipe"), dict):
            definition = definition["recipe"]
        definition = _parse_object("the recipe", definition, _RECIPE_KEYS, ["rules"])
        drop_prefixes = definition.get("drop_prefixes") or ()
        if not all(isinstance(prefix, str) and prefix for prefix in drop_prefixes):
            raise MoejaxError(
                "drop_prefixes in the recipe must contain only non-empty strings, "
                f"got {drop_prefixes!r}"
            )
        default_mode = definition.get("mode") or "affine"
        rules = tuple(
            _parse_rule(rule_number, rule, default_mode)
            for rule_number, rule in enumerate(definition["rules"], start=1)
        )
        return cls(definition, rules)

    @classmethod
    def from_plan(cls, plan: str) -> Recipe:
        """Parses a plan: items such as `decoder=W4/g128/asym`, separated by spaces or commas.

        The plan `mxfp4` is shorthand for `experts=mxfp4`.

        Raises:
            MoejaxError: If an item is malformed or repeats a component.
        """
        items = ["experts=mxfp4"] if plan == "mxfp4" else plan.replace(",", " ").split()
        rules_by_component: dict[str, dict[str, Any]] = {}
        for item in items or [""]:
            component, _, scheme_text = item.partition("=")
            match = _PLAN_SCHEME_PATTERN.fullmatch(scheme_text.lower())
            if component not in _PLAN_COMPONENTS or component in rules_by_component or not match:
                raise MoejaxError(
                    f"unknown quantize {item!r}: expected mxfp4, the path of a recipe, or items "
                    "such as decoder=W4/g128/asym, at most one for each of "
                    f"{', '.join(_PLAN_COMPONENTS)}"
                )
            rules_by_component[component] = _build_plan_rule(component, match)
        rules = [
            rules_by_component[name] for name in _PLAN_COMPONENTS if name in rules_by_component
        ]
        return cls.from_dict({"name": plan, "mode": "affine", "rules": rules, "drop_prefixes": []})

    @property
    def max_weight_bytes(self) -> int | None:
        """The memory budget minus the runtime reserve, or None if the recipe has no budget."""
        budget_bytes = self.definition.get("memory_budget_bytes")
        if not budget_bytes:
            return budget_bytes
        return budget_bytes - (self.definition.get("runtime_reserve_floor_bytes") or 0)

    def drops_weight(self, name: str) -> bool:
        """Returns whether the stored weight `name` starts with one of `drop_prefixes`."""
        return name.startswith(tuple(self.definition.get("drop_prefixes") or ()))

    def find_rule(self, names: Sequence[str]) -> Rule | None:
        """Returns the first rule that matches any of one weight's `names`, or None."""
        for rule in self.rules:
            if any(rule.pattern.search(name) for name in names):
                return rule
        return None


def _build_plan_rule(component: str, match: re.Match) -> dict[str, Any]:
    """Returns the JSON rule for a plan item, given the `match` of its scheme."""
    rule = {"name": component, "pattern": _build_component_pattern(component)}
    if not match["bits"]:
        return rule | {"mode": "mxfp4"}
    return rule | {
        "bits": int(match["bits"]),
        "group_size": int(match["group_size"] or _DEFAULT_GROUP_SIZE),
        "symmetric": match["symmetry"] == "sym",
    }


def _build_component_pattern(component: str) -> str:
    """Returns a regular expression that matches the weights of `component` and no others."""
    components = list(_COMPONENT_PATTERNS)
    if component == "decoder":
        excluded_components = [name for name in components if name not in _DECODER_COMPONENTS]
        included = ""
    else:
        excluded_components = components[: components.index(component)]
        included = f".*(?:{_COMPONENT_PATTERNS[component]})"
    excluded = "|".join(_COMPONENT_PATTERNS[name] for name in excluded_components)
    return f"^(?!.*(?:{excluded})){included}" if excluded else included


def _parse_rule(rule_number: int, rule: Any, default_mode: Any) -> Rule:
    description = f"rule {rule_number} of the recipe"
    mode = default_mode
    if isinstance(rule, dict) and rule.get("mode"):
        mode = rule["mode"]
    is_affine = mode == "affine"
    required_keys = ["pattern", "bits", "group_size"] if is_affine else ["pattern"]
    rule = _parse_object(description, rule, _RULE_KEYS, required_keys)
    bits = rule.get("bits", MXFP4.bits)
    group_size = rule.get("group_size", MXFP4.group)
    scheme = Scheme(mode, bits, group_size, rule.get("symmetric", not is_affine))
    if scheme != MXFP4 and (not is_affine or bits not in SUPPORTED_BITS or group_size < 1):
        raise MoejaxError(
            f"{description} has mode={mode!r}, bits={bits} and group_size={group_size}; "
            "supported: affine with 2 to 8 bits, and mxfp4 with bits=4 and group_size=32"
        )
    try:
        pattern = re.compile(rule["pattern"])
    except re.error as error:
        raise MoejaxError(
            f"pattern in {description} is not a valid regular expression: {error}"
        ) from None
    return Rule(rule.get("name") or f"rule-{rule_number}", pattern, scheme)


def _parse_object(
    description: str, value: Any, annotations: Mapping[str, Any], required_keys: Sequence[str]
) -> dict[str, Any]:
    """Validates a JSON object, and returns it with integral floats, such as 12e9, as integers."""
    if isinstance(value, Mapping):
        value = {
            key: int(item) if isinstance(item, float) and item.is_integer() else item
            for key, item in value.items()
        }
    validate_mapping(description, value, annotations, required=required_keys)
    return value
