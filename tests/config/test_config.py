"""Loading, validating and printing configs."""

from pathlib import Path

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from spkid.config.dump import format_config, format_config_reference
from spkid.config.load import list_shipped_configs, load_config, parse_config
from spkid.config.sections import StorageSettings, get_sections
from spkid.core.settings import GeneralSettings
from spkid.corpora import DataSettings
from spkid.engine.settings import ClusterSettings
from spkid.errors import SpkidError
from spkid.features.settings import FeatureSettings
from spkid.models.gmm.ubm import UbmSettings
from spkid.scoring.svm import SvmSettings
from tests.limits import run_with_resource_limits

YAML_TOKENS = ["ubm", "passes", "systems", "a", "3"]
YAML_TOKENS += [":", ": ", "\n", "  ", "- ", "[", "]", "{", "}", "&x ", "*x", "<<", "? "]


def list_all_settings(config):
    return [
        [system_config[section] for section in get_sections().values()]
        for system_config in (config, *config.systems.values())
    ]


def test_values_converted_by_key_type(tmp_path):
    text = "description: no\nseed: 08\nsvm: {c: 1e-3}\nfeatures: {remove_dc: no, normalise: no, vad: null}\n"
    (tmp_path / "a.yaml").write_text(text)
    overrides = [
        "description=no",
        "seed=08",
        "svm.c=1e-3",
        "features.remove_dc=no",
        "features.normalise=no",
        "features.vad=null",
    ]
    for config in (load_config(tmp_path / "a.yaml"), load_config("gmm-ubm", overrides)):
        assert config[GeneralSettings].description == "no"
        assert config[GeneralSettings].seed == 8
        assert config[SvmSettings].c == 0.001
        features = config[FeatureSettings]
        assert (features.remove_dc, features.normalise, features.vad) == (False, "none", None)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_windows_encodings_and_paths(tmp_path, encoding):
    (tmp_path / "a.yaml").write_bytes(
        "description: Zoé\r\nubm:\r\n  gaussians: 64\r\ndata:\r\n  corpus: a\\b.csv\r\n".encode(encoding)
    )
    config = load_config(tmp_path / "a.yaml")
    assert (config[GeneralSettings].description, config[UbmSettings].gaussians) == ("Zoé", 64)
    assert config[DataSettings].corpus == str(tmp_path / "a/b.csv")


def test_all_errors_listed_with_line_numbers():
    text = "ubm:\n  gausians: 4\n  passes: 0\nfeature: {}\nscorer: smv\nrelevance: 3\n"
    text += "svm: {c: '0,5'}\nfeatures: {cepstra: 99}\n"
    with pytest.raises(SpkidError) as error:
        parse_config(text, "a.yaml")
    for expected in (
        "a.yaml, line 2: ubm.gausians is not a key; did you mean gaussians?",
        "line 3: ubm.passes must be at least 1",
        "line 4: feature is not a key; did you mean features?",
        "line 5: scorer cannot be 'smv'; did you mean svm?",
        "line 6: relevance is not a key; did you mean adapt.relevance",
        "line 7: svm.c takes a number",
        "line 8: in features, cepstra (99) cannot be more than filters",
    ):
        assert expected in str(error.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed: 1\nseed: 2\n", "line 2: seed was already given"),
        ("ubm:\n  passes: 1\nubm.passes: 2\n", "line 3: ubm.passes was already given"),
        ("ubm:\n\tpasses: 1\n", "spaces, not tabs"),
        ("ubm:\n  passes:3\n", "takes `key: value` lines"),
        ("- seed\n", "takes `key: value` lines"),
        ("svm: {c: .nan}", "takes a number"),
        ("svm: {c: inf}", "takes a number"),
        ("seed: 1.5", "seed takes a whole number, not '1.5'"),
        ("ubm: {gaussians: up to 0}", "ubm.gaussians must be at least 1, not 0"),
        ("calibration: {enabled: 2}", "takes true or false, not '2'"),
        ("seed: 1\nubm: {<<: 3}\n", "line 2 is not valid YAML"),
        ("systems: {a: {data: {corpus: x}}}", "belongs at the top level"),
    ],
)
def test_invalid_config_message(text, message):
    with pytest.raises(SpkidError, match=message):
        parse_config(text, "a.yaml")


def test_extends_and_override_precedence(tmp_path):
    (tmp_path / "base.yaml").write_text("extends: gmm-ubm\nubm: {gaussians: 8, passes: 7}\n")
    (tmp_path / "a.yaml").write_text(
        "extends: base.yaml\nubm: {passes: 9}\nsystems: {x: {extends: ivector}, y: {ubm: {passes: 2}}}\n"
    )
    config = load_config(tmp_path / "a.yaml", ["ubm.gaussians=up to 16", "cluster.stages.adapt.cpus=3"])
    assert (config[GeneralSettings].scorer, config[UbmSettings].passes) == ("gmm-ubm", 9)
    assert config.systems["x"][GeneralSettings].vector == "ivector"
    assert config.systems["y"][UbmSettings].gaussians == "up to 16"
    assert config.systems["y"][UbmSettings].passes == 2
    assert config[ClusterSettings].stages["adapt"].cpus == 3
    assert config[ClusterSettings].uses_slurm


def test_override_applies_to_all_fusion_members():
    systems = load_config("best", ["systems.mel=null", "features.kind=plp"]).systems
    assert "mel" not in systems
    assert {system_config[FeatureSettings].kind for system_config in systems.values()} == {"plp"}


@pytest.mark.parametrize("name", list_shipped_configs())
def test_format_config_round_trip(name):
    config = load_config(name)
    assert config[GeneralSettings].description
    assert list_all_settings(parse_config(format_config(config, explain=True), name)) == list_all_settings(
        config
    )


@given(st.text(st.characters(exclude_categories=["Cs"])))
@example("\x85")
@example("a\u2028b\n c")
def test_format_config_round_trip_arbitrary_text(text):
    config = load_config("gmm-ubm").with_values(GeneralSettings, description=text)
    assert parse_config(format_config(config), "a.yaml")[GeneralSettings].description == text


@given(st.lists(st.sampled_from(YAML_TOKENS)))
def test_arbitrary_yaml_parses_or_raises_spkid_error(tokens):
    try:
        assert parse_config("".join(tokens), "a.yaml")[UbmSettings].passes >= 1
    except SpkidError as error:
        assert "a.yaml" in str(error)


ALIAS_BOMB = "a0: &a0 [x, x]\n" + "".join(
    f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}, *a{n}, *a{n}]\n" for n in range(30)
)
MERGE_BOMB = "a0: &a0 {x: 1}\n" + "".join(f"a{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}]}}\n" for n in range(99))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (ALIAS_BOMB, "limits"),
        (MERGE_BOMB, "limits"),
        ("a: &a {<<: *a}", "limits"),
        ("a: &a [*a]", "limits"),
        ("a: " + "[" * 5000, "limits"),
        ("[" * 49_000, "limits"),
        ("? " + "a." * 49_000 + "a\n: 1", "limit of 12 levels"),
        ("#" * 300_000, "limit"),
        ("extends: a.yaml", "cycle"),
    ],
    ids=[
        "aliases",
        "merges",
        "recursive-merge",
        "recursion",
        "depth",
        "brackets",
        "dotted-key",
        "size",
        "cycle",
    ],
)
def test_input_over_limit_rejected_quickly(tmp_path, text, message):
    (tmp_path / "a.yaml").write_text(text)
    output = run_with_resource_limits(
        f"from spkid.config.load import load_config\nload_config({str(tmp_path / 'a.yaml')!r})", seconds=30
    )
    assert output.startswith("refused:")
    assert message in output


def test_config_reference_page_up_to_date():
    page = Path(__file__).parents[2] / "docs/config-reference.md"
    assert page.read_text("utf-8") == format_config_reference(), "run `make docs`"


def test_fusion_with_changed_cache_round_trip():
    saved = parse_config(
        format_config(load_config("best").with_values(StorageSettings, cache="/shared")), "saved"
    )
    assert saved[StorageSettings].cache == "/shared"
    assert len(saved.systems) == 4


def test_merge_key_precedence():
    text = """
systems:
  a: {ubm: &first {passes: 3, gaussians: 8}}
  b: {ubm: &second {passes: 4, start_passes: 5}}
  c: {ubm: {gaussians: 16, <<: [*first, *second]}}
"""
    ubm = parse_config(text, "a.yaml").systems["c"][UbmSettings]
    assert (ubm.gaussians, ubm.passes, ubm.start_passes) == (16, 3, 5)
