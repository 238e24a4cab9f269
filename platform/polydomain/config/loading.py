"""Building a config from a YAML file and `key=value` overrides."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from difflib import get_close_matches
from os import PathLike
from typing import Any

from pydantic import BaseModel, ValidationError

from polydomain import storage
from polydomain.config.schema import Config
from polydomain.config.stages import Affects
from polydomain.config.yaml_parser import parse_yaml
from polydomain.errors import PolydomainError

MAX_CONFIG_BYTES = 1 << 20

type ConfigLike = Config | Mapping[str, Any] | str | PathLike[str] | None


def load_config(*sources: ConfigLike, **sections: Any) -> Config:
    """Merge YAML files, `key=value` strings, mappings and configs. Later sources take priority."""
    return validate_config(merge_config_sources([*sources, sections]))


def merge_config_sources(sources: Sequence[ConfigLike]) -> dict[str, Any]:
    """Return the keys that `sources` set, as nested dictionaries, without validating values."""
    tree: dict[str, Any] = {}
    for source in sources:
        for key, value in _to_mapping(source).items():
            _set_nested_value(tree, Config, str(key), value, prefix="")
    return tree


def validate_config(tree: Mapping[str, Any]) -> Config:
    try:
        return Config.model_validate(tree)
    except ValidationError as error:
        raise PolydomainError(_format_validation_error(error)) from None


def iterate_config_keys(section: type[BaseModel] = Config, prefix: str = "") -> Iterator[str]:
    return (key for key, _ in _iterate_key_stages(section, prefix))


def flatten_config(config: Config) -> dict[str, Any]:
    """Return a mapping from each dotted key to its JSON-compatible value."""
    values: dict[str, Any] = {}
    tree = config.model_dump(mode="json")
    for key in iterate_config_keys():
        value = tree
        for name in key.split("."):
            value = value[name]
        values[key] = value
    return values


def list_keys_affecting(*stages: Affects) -> frozenset[str]:
    return frozenset(key for key, stage in _iterate_key_stages() if stage in stages)


def select_values(config: Config, *stages: Affects) -> dict[str, Any]:
    """Return the part of `flatten_config` whose keys affect `stages`."""
    keys = list_keys_affecting(*stages)
    return {key: value for key, value in flatten_config(config).items() if key in keys}


def _iterate_key_stages(
    section: type[BaseModel] = Config, prefix: str = "", section_stage: Affects | None = None
) -> Iterator[tuple[str, Affects | None]]:
    """A key's own annotation overrides its section's."""
    for name, field in section.model_fields.items():
        stage = next((item for item in field.metadata if isinstance(item, Affects)), section_stage)
        if subsection := _get_subsection(section, name):
            yield from _iterate_key_stages(subsection, f"{prefix}{name}.", stage)
        else:
            yield prefix + name, stage


def format_suggestion(name: str, choices: Sequence[str]) -> str:
    matches = get_close_matches(name.lower(), choices, n=1)
    return f" Did you mean {matches[0]}?" if matches else ""


def _to_mapping(source: ConfigLike) -> Mapping[str, Any]:
    if source is None:
        return {}
    if isinstance(source, Config):
        return source.model_dump(exclude_unset=True)
    if isinstance(source, Mapping):
        return source
    text = str(source)
    key, separator, value = text.partition("=")
    if not separator or not isinstance(source, str) or "/" in key:
        return _read_config_file(text)
    # Paths can contain YAML syntax, so only a list or mapping literal is parsed as YAML.
    if value[:1] + value[-1:] in ("[]", "{}"):
        return {key.strip(): parse_yaml(value, key)}
    return {key.strip(): None if value in ("", "null") else value}


def _read_config_file(location: str) -> Mapping[str, Any]:
    info = storage.get_file_info(storage.make_absolute(location))
    if info is None:
        raise PolydomainError(f"{location} is neither a config file nor key=value.")
    if info.size > MAX_CONFIG_BYTES:
        raise PolydomainError(f"{location} is too large for a config: the limit is 1 MiB.")
    try:
        text = storage.read_bytes(storage.make_absolute(location)).decode("utf-8-sig")
    except UnicodeDecodeError:
        raise PolydomainError(f"{location} is not UTF-8 text. Save it as UTF-8.") from None
    tree = parse_yaml(text, location)
    if not isinstance(tree, dict | None):
        raise PolydomainError(f"{location} must contain a mapping of `key: value` lines.")
    return tree or {}


def _get_subsection(section: type[BaseModel], name: str) -> type[BaseModel] | None:
    annotation = section.model_fields[name].annotation
    return (
        annotation if isinstance(annotation, type) and issubclass(annotation, BaseModel) else None
    )


def _set_nested_value(
    tree: dict[str, Any], section: type[BaseModel], key: str, value: Any, prefix: str
) -> None:
    name, _, remaining_key = key.partition(".")
    if name not in section.model_fields:
        raise PolydomainError(_format_unknown_key_error(prefix + key, value))
    subsection = _get_subsection(section, name)
    if subsection is None and not remaining_key:
        tree[name] = copy.deepcopy(value)
    elif subsection is None:  # An entry of a mapping field; its key may contain dots.
        existing = tree.get(name)
        if isinstance(existing, list | tuple):  # A list stands for keys without values.
            existing = dict.fromkeys(map(str, existing))
        tree[name] = {**(existing if isinstance(existing, dict) else {}), remaining_key: value}
    elif remaining_key or isinstance(value, Mapping | None):
        children = {remaining_key: value} if remaining_key else value or {}
        for child_key, child_value in children.items():
            _set_nested_value(
                tree.setdefault(name, {}),
                subsection,
                str(child_key),
                child_value,
                f"{prefix}{name}.",
            )
    else:
        example_key = next(iterate_config_keys(subsection, f"{prefix}{name}."))
        raise PolydomainError(
            f"{prefix}{name} is a section. Set a key in it, such as {example_key}."
        )


def _format_unknown_key_error(key: str, value: Any) -> str:
    while isinstance(value, Mapping) and value:
        child_key, value = next(iter(value.items()))
        key = f"{key}.{child_key}"
    keys = list(iterate_config_keys())
    suffix_matches = [valid_key for valid_key in keys if valid_key.endswith(f".{key.lower()}")]
    suggestion = (
        f" Did you mean {' or '.join(suffix_matches)}?"
        if suffix_matches
        else format_suggestion(key, keys)
    )
    return f"Unknown config key {key!r}.{suggestion}"


def _format_validation_error(error: ValidationError) -> str:
    """Return a one-line message for the first invalid key, listing its accepted values."""
    keys = set(iterate_config_keys())
    reasons: dict[str, list[str]] = {}
    inputs: dict[str, Any] = {}
    for detail in error.errors():
        path = [str(name) for name in detail["loc"]]
        prefixes = (".".join(path[:length]) for length in range(len(path) + 1))
        key = next((key for key in prefixes if key in keys), "")
        reason = detail["msg"].removeprefix("Value error, ").removeprefix("Input ")
        reasons.setdefault(key, []).append(reason.split(", unable to")[0])
        inputs.setdefault(key, detail["input"])
    key, constraints = next(iter(reasons.items()))
    if not key:
        return f"{constraints[0]}."
    value_description = (
        "has an empty value" if inputs[key] is None else f"is {str(inputs[key])[:80]!r}"
    )
    return f"{key} {value_description}, but {', or '.join(dict.fromkeys(constraints))}."
