"""What Debian 12's lavapipe lacks: cooperative matrices, and subgroups of 16."""

import os
import subprocess
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(
    "RECENT_TEST_VULKAN" not in os.environ, reason="scripts/test --full builds this where micromamba is installed"
)


def run(*arguments, **variables):
    command = [os.environ["RECENT_TEST_VULKAN"], *arguments]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | variables)
    assert done.returncode == 0 and "[       OK ]" in done.stdout, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("weights", ["LAYOUT_4_MIN_256", "LAYOUT_8_ZERO_32", "COMPACT_IQ2_XS"])
def test_cooperative_matrices_give_the_cpus_bits(weights):
    run(f"products/{weights}", "matrix")


def test_staged_dot_products_give_the_cpus_bits_in_every_layout():
    run("products/*", "dot")


@pytest.mark.parametrize(
    "tests", ["products/LAYOUT_?_*_256", "sampling*", "*attention*", "four_bit*", "states*", "experts*"]
)
def test_subgroups_of_16(tests):
    if "avx512f" not in Path("/proc/cpuinfo").read_text():
        pytest.skip("lavapipe has them only with AVX-512")
    assert "subgroups of 16" in run(tests, LP_NATIVE_VECTOR_WIDTH="512")
