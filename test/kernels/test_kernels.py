"""The CUDA kernels against float64, on the lists in cases/."""

import re

import pytest
from programs import CASES, TARGETS, passing_lines, program, run
from random_cases import random_case

FAMILIES = {"hopper": "family=auto tiles=1", "portable": "sm=80 tiles=1"}
# sm86 has less shared memory, and so other tiles. On the large GPU, most cases run on the decoding kernel.
SETTINGS = [FAMILIES["hopper"], "sm=86 tiles=1", "multiprocessors=132"]
# The emulator tags every kernel's name. Braces mark the lambdas inside one.
KERNEL_SYMBOL = re.compile(r"^(\w+) [tTW] (?:void )?((?:[\w:]|\(anonymous namespace\))+\[abi:kernel\][^{\n]*\))$", re.M)


def family_of(line):
    return "hopper" if "| hopper_" in line else "portable"


def in_both_forms(checker, *arguments):
    """Sinks are rare, so they keep a call off a variant's common form."""
    return [line for rare in ([], ["sinks=0"]) for line in passing_lines(checker, "--launched", *arguments, *rare)]


def unreached_kernels(checker, lines):
    """Those that the output of --launched does not list."""
    launched = {line.split()[1] for line in lines if line.startswith("launched")}
    kernels = dict(KERNEL_SYMBOL.findall(run("nm", "--demangle", checker).stdout))
    assert launched <= kernels.keys()
    return sorted(kernels[address].replace("sdpa_memeff::", "") for address in kernels.keys() - launched)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    "cases", ["shapes", "tall_tiles", "wide_heads", "block_sums", "visibility", "bias", "bias_summaries", "numbers"]
)
def test_cases(cases, family, target):
    lines = passing_lines(program("kernel_check", target), CASES / f"{cases}.cases", FAMILIES[family])
    if target == "emulator":
        families = [family_of(line) for line in lines[:-1]]
        assert families.count(family) > len(families) / 2


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("settings", SETTINGS)
@pytest.mark.parametrize(
    "cases", ["bits", "empty_rows", "unverified", "unwritten_keys", "score_functions", "ranges", "ragged", "pages"]
)
def test_cases_in_every_form_of_kernel(cases, settings, target):
    passing_lines(program("kernel_check", target), CASES / f"{cases}.cases", settings)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("family", ["family=auto", "sm=86"])
@pytest.mark.parametrize("inputs", ["dtype=f16 d=64", "dtype=bf16 d=128", "dtype=f16 d=160", "dtype=f32 d=32"])
def test_an_invariant_row_has_the_same_bits_in_every_kind_of_call(inputs, family, target, tmp_path):
    step = "q=1 q_from=270"
    calls = [
        "q=271 causal=1",
        "b=2 q=400 causal=1 multiprocessors=1",
        "q=100 k=300 q_from=200 causal=1 bottom_right=1",
        f"{step} k=271 multiprocessors=132",
        f"{step} b=3 k=900 mask=prefix span=271 mask_shape=bk",
        f"{step} k=900 bias=zero bias_hides=prefix span=271 bias_shape=k bias_fill=-inf,min",
        f"{step} key_counts=271+600 page=1,16",
        "packed=280+5 lead=7 causal=1 packed_lse=1",
    ]
    cases = tmp_path / "invariant.cases"
    cases.write_text("\n".join(f"{call} {inputs} h=2 kh=1 magnitude=3 invariant=1 digest=270" for call in calls))
    lines = passing_lines(program("kernel_check", target), cases, family, "grads=none")
    assert len({re.search(r" digest (\w+)", line)[1] for line in lines[:-1]}) == 1


@pytest.mark.parametrize("target", TARGETS)
def test_decoding_ignores_unwritten_keys_behind_a_bias(target):
    lines = passing_lines(program("kernel_check", target), CASES / "unwritten_keys_in_decode.cases")
    assert all("| decode:" in line for line in lines[:-1])


@pytest.mark.parametrize("target", TARGETS)
def test_values_that_lie_in_the_keys_are_not_loaded_again(target):
    lines = passing_lines(program("kernel_check", target), CASES / "latent.cases")
    assert sum(" hopper_forward:30 " in line for line in lines) > len(lines) / 2


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("gpu", ["sm=80", "sm=86"])
def test_plain_tiles_and_shared_rows(gpu, target):
    passing_lines(program("kernel_check", target), CASES / "plain_tiles.cases", gpu, "tiles=1")


@pytest.mark.parametrize("target", TARGETS)
def test_a_warpgroup_for_each_gradient(target):
    passing_lines(program("kernel_check", target), CASES / "by_gradient.cases", FAMILIES["hopper"])


@pytest.mark.parametrize("target", TARGETS)
def test_packed_sequences_with_wide_or_unequal_heads(target):
    passing_lines(program("kernel_check", target), CASES / "empty_boxes.cases", FAMILIES["hopper"], "exact=1")


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("family", FAMILIES)
def test_only_large_calls_use_tf32(family, target):
    lines = passing_lines(program("kernel_check", target), CASES / "tf32.cases", FAMILIES[family])
    assert float(re.search(r" out (\S+)", lines[0])[1]) > 1e-5


@pytest.mark.parametrize("target", TARGETS)
def test_every_hopper_variant_refills_its_buffers(target):
    checker = program("kernel_check", target)
    lines = in_both_forms(checker, CASES / "refills.cases", FAMILIES["hopper"])
    if target == "emulator":
        # A variant's bf16 kernel, of DType 1, moves its data as the fp16 one does.
        unreached = unreached_kernels(checker, lines)
        assert [name for name in unreached if name.startswith("hopper::") and "(DType)1" not in name] == []


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("order", ["schedule=1", "schedule=2", "deterministic=1"])
@pytest.mark.parametrize("cases", ["fused_dq", "windows"])
def test_blocks_share_the_sum_for_dq(cases, order, target):
    passing_lines(program("kernel_check", target), CASES / f"{cases}.cases", FAMILIES["hopper"], order)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("gpu", ["family=auto", "sm=86"])
def test_strips(gpu, target):
    lines = passing_lines(program("kernel_check", target), CASES / "strips.cases", gpu)
    # The others are here for their backward pass.
    assert sum("| decode:" in line for line in lines) > len(lines) / 2


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("settings", SETTINGS)
def test_random_mixtures_of_features(settings, target, tmp_path):
    cases = tmp_path / "random.cases"
    cases.write_text("\n".join(random_case(seed) for seed in range(30)))
    passing_lines(program("kernel_check", target), cases, settings)


@pytest.mark.parametrize("target", TARGETS)
def test_every_kernel_runs(target):
    checker = program("kernel_check", target)
    lines = in_both_forms(checker, CASES / "variants.cases", "family=auto", "tiles=1")
    lines += passing_lines(checker, "--launched", CASES / "variants.cases", "family=portable", "tiles=1")
    lines += in_both_forms(checker, CASES / "strip_variants.cases")
    lines += passing_lines(checker, "--launched", CASES / "utilities.cases")
    if target == "emulator":
        unreached = unreached_kernels(checker, lines)
        assert not unreached, "no list of variants reaches:\n" + "\n".join(unreached)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    "kernel", ["decode:3", "hopper_forward:22", "portable_forward:5", "hopper_backward:7", "portable_dkv:0"]
)
def test_a_forced_kernel_takes_a_call_that_it_would_not_get(kernel, target):
    checker, case = program("kernel_check", target), ["q=150", "k=140", "d=32", "causal=1", "multiprocessors=1"]
    assert f" {kernel} " not in passing_lines(checker, *case)[0]
    assert f" {kernel} " in passing_lines(checker, *case, f"kernel={kernel}")[0]


@pytest.mark.parametrize("settings", SETTINGS)
def test_no_access_is_out_of_bounds_or_misaligned(settings):
    passing_lines(program("sanitized_kernel_check"), CASES / "bounds.cases", settings, "exact=1")


@pytest.mark.parametrize("sm", [80, 120])
def test_other_gpus_get_the_portable_family(sm):
    lines = passing_lines(program("kernel_check"), f"sm={sm}", "q=70", "d=64,256", "dtype=f16,f32", "causal=1")
    assert {family_of(line) for line in lines[:-1]} == {"portable"}


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("casual=1", "casual is not a key"),
        ("d=5", "multiples of 16 bytes"),
        ("missing.cases", "cannot read"),
        ("kernel=fast", "no kernel named fast"),
    ],
)
def test_a_misspelt_case_does_not_pass(argument, message):
    result = run(program("kernel_check"), argument)
    assert result.returncode == 2
    assert message in result.stderr
