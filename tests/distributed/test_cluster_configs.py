"""Each file in cluster_configs/ against its schema, with no cloud and no network."""

import copy
import json
import re
import subprocess
from importlib.resources import files

import botocore.session
import jsonschema
import pytest
import yaml
from botocore.exceptions import ParamValidationError
from botocore.validate import validate_parameters
from ray.autoscaler._private.kuberay.autoscaling_config import (
    _derive_autoscaling_config_from_ray_cr,
)
from ray.autoscaler._private.util import prepare_config, validate_config

from polydomain.config.schema import Runtime
from polydomain.distributed.capacity import NodeGroup, parse_capacity
from polydomain.distributed.placement import allocate_workers
from tests.processes import ROOT

CONFIG_DIRECTORY = ROOT / "cluster_configs"
RAYJOB_SCHEMA = ROOT.parent / "shared/schemas/rayjob-v1.json"
# Ray's providers read these, though its schema does not list them.
UNLISTED_PROVIDER_KEYS = {
    "cache_stopped_nodes",
    "gcs_address",
    "use_node_id_as_ip",
    "launch_multiple",
    "disable_node_updaters",
    "disable_launch_config_check",
}
# These mappings accept any key, or are validated by Kubernetes itself.
FREE_FORM_KEYS = {"resources", "nodeSelector", "rayStartParams", "metadata"}


def load_cluster_config(name):
    return yaml.safe_load((CONFIG_DIRECTORY / f"{name}.yaml").read_text())


def forbid_unknown_keys(schema):
    """Return a copy of `schema` that rejects unknown keys."""
    if isinstance(schema, list):
        return list(map(forbid_unknown_keys, schema))
    if not isinstance(schema, dict):
        return schema
    is_object = schema.get("type") == "object" and "properties" in schema
    child = {key: forbid_unknown_keys(value) for key, value in schema.items()}
    return child | {"additionalProperties": False} if is_object else child


def build_ec2_validator():
    """Ray passes a node's config on to RunInstances, after choosing one of its subnets."""
    operation = botocore.session.get_session().get_service_model("ec2")
    shape = operation.operation_model("RunInstances").input_shape

    def validate(node):
        request = node | {"MinCount": 1, "MaxCount": 1}
        request["SubnetId"] = request.pop("SubnetIds")[0]
        validate_parameters(request, shape)

    return validate


def build_compute_engine_validator():
    """Google's discovery document describes an instance in a dialect of JSON Schema."""
    document = files("googleapiclient") / "discovery_cache/documents/compute.v1.json"
    schemas = json.loads(document.read_text())["schemas"]

    def validate(value, schema=schemas["Instance"]):
        schema = schemas[schema["$ref"]] if "$ref" in schema else schema
        if schema["type"] == "object":
            for key, child in value.items():
                validate(child, schema["properties"][key])
        elif schema["type"] == "array":
            for child in value:
                validate(child, schema["items"])
        elif schema.get("format") != "int64":  # These are typed as strings, but accept numbers.
            jsonschema.validate(
                value, {key: schema[key] for key in ("type", "enum") if key in schema}
            )

    return validate


def build_validator(name):
    if name == "kuberay":
        if not RAYJOB_SCHEMA.exists():
            pytest.skip("KubeRay's RayJob schema is not in ../shared/schemas")
        schema = json.loads(RAYJOB_SCHEMA.read_text())
        schema["properties"]["metadata"] = True
        return jsonschema.Draft7Validator(forbid_unknown_keys(schema)).validate
    schema = json.loads((files("ray.autoscaler") / "ray-schema.json").read_text())
    provider = forbid_unknown_keys(schema["properties"]["provider"])
    provider["properties"] = dict.fromkeys(UNLISTED_PROVIDER_KEYS, True) | provider["properties"]
    validate_node = {
        "aws": build_ec2_validator,
        "gcp": build_compute_engine_validator,
        "local": lambda: len,
    }[name]()

    def validate(config):
        jsonschema.Draft7Validator(schema).validate(config)
        jsonschema.Draft7Validator(provider).validate(config["provider"])
        for node_type in config["available_node_types"].values():
            validate_node(node_type["node_config"])

    return validate


def generate_misspellings(value, path=()):
    """Copies of `value`, each with one key misspelt."""
    if isinstance(value, list):
        for index, item in enumerate(value):
            for key_path, mutated in generate_misspellings(item, path):
                yield key_path, [*value[:index], mutated, *value[index + 1 :]]
    elif isinstance(value, dict) and not FREE_FORM_KEYS.intersection(path):
        for key, child in value.items():
            if path[-1:] != ("available_node_types",):
                yield (*path, key), {k + "x" * (k == key): v for k, v in value.items()}
            for key_path, mutated in generate_misspellings(child, (*path, key)):
                yield key_path, value | {key: mutated}


@pytest.mark.parametrize("name", sorted(file.stem for file in CONFIG_DIRECTORY.glob("*.yaml")))
def test_config_matches_its_schema_and_any_misspelt_key_is_rejected(name):
    validate, config = build_validator(name), load_cluster_config(name)
    validate(config)
    if name != "kuberay":
        validate_config(prepare_config(copy.deepcopy(config)))

    def is_valid(mutated):
        try:
            validate(mutated)
        except (jsonschema.ValidationError, ParamValidationError, KeyError):
            return False
        return True

    results = [(key_path, is_valid(mutated)) for key_path, mutated in generate_misspellings(config)]
    assert len(results) > 20
    assert [key_path for key_path, was_accepted in results if was_accepted] == []


@pytest.mark.parametrize("name", ["aws", "gcp"])
def test_cloud_config_has_spot_gpus_token_authentication_and_no_public_address(name):
    config = load_cluster_config(name)
    worker = config["available_node_types"]["gpu"]
    assert (worker["min_workers"], config["auth_mode"]) == (0, "token")
    assert "spot" in str(worker["node_config"]).lower()
    assert config["provider"]["use_internal_ips"]
    assert not re.search(r"0\.0\.0\.0|accessConfigs", str(config))
    assert "pip install" not in str(prepare_config(config))  # Ray's defaults fetch a nightly.


@pytest.mark.parametrize("name", ["aws", "gcp", "kuberay"])
def test_default_placement_uses_one_to_four_gpus(name):
    config = load_cluster_config(name)
    if name == "kuberay":
        metadata = {"name": "cluster", "namespace": "default"}
        cluster = {"metadata": metadata, "spec": config["spec"]["rayClusterSpec"]}
        config = _derive_autoscaling_config_from_ray_cr(cluster)
    placement = allocate_workers(Runtime(), parse_capacity(config, head=NodeGroup(0, 0)))
    assert (placement.gpu, placement.min_workers, placement.max_workers) == (True, 1, 4)


def test_dockerfile_and_local_script_are_well_formed():
    file_names = {path.name for path in CONFIG_DIRECTORY.iterdir() if path.suffix != ".yaml"}
    assert file_names == {"Dockerfile", "local.sh"}
    subprocess.run(["bash", "-n", CONFIG_DIRECTORY / "local.sh"], check=True)
    text = re.sub(r"\\\n|#.*", "", (CONFIG_DIRECTORY / "Dockerfile").read_text())
    instructions = [line.split() for line in text.splitlines() if line.strip()]
    keywords = {instruction[0] for instruction in instructions}
    assert keywords == {"FROM", "RUN", "WORKDIR", "COPY", "USER", "ENV", "ARG"}
    assert all(
        (ROOT / file).exists()
        for instruction in instructions
        if instruction[0] == "COPY"
        for file in instruction[1:-1]
    )


def test_rayjob_version_matches_the_locked_ray_version():
    version = load_cluster_config("kuberay")["spec"]["rayClusterSpec"]["rayVersion"]
    assert re.search(rf"^ray=={version}\s", (ROOT / "requirements.txt").read_text(), re.M)
