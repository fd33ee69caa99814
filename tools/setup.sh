# What tools/demo and tools/test share: a Python with the packages they need, and the library built for its torch.
#
#   PYTHON      the interpreter whose torch is used (default: python3)
#   BUILD_DIR   where to build (default: a folder under build/ for each interpreter)
#   CMAKE_ARGS  more options for the library's build, such as -DSDPA_MEMEFF_CUDA=OFF
#   CMAKE_BUILD_PARALLEL_LEVEL  how many compilers run at once (default: one a core)
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
unset SDPA_MEMEFF
export CMAKE_BUILD_PARALLEL_LEVEL=${CMAKE_BUILD_PARALLEL_LEVEL:-$(OMP_NUM_THREADS= nproc)}

given_python=$("${PYTHON:-python3}" -c '
import sys
if sys.version_info < (3, 10):
    sys.exit("sdpa_memeff needs Python 3.10 or later. Set PYTHON to choose another interpreter.")
print(sys.executable)')
build=$(realpath -m "${BUILD_DIR:-build/python-$(cksum <<<"$given_python" | cut -d' ' -f1)}")

# Missing packages go into an environment of our own that also sees the given one, which is never changed.
python=$given_python
if [[ -e $build/venv/ready ]]; then python=$build/venv/bin/python; fi
export PATH=$build/venv/bin:$(dirname "$given_python"):$PATH

install() {
  echo "Installing $* into $build/venv"
  if [[ ! -e $build/venv/ready ]]; then
    "$given_python" -m venv "$build/venv" || return
    "$given_python" -c '
import site
for folder in [site.getusersitepackages()] * bool(site.ENABLE_USER_SITE) + site.getsitepackages():
    print(f"import site; site.addsitedir({folder!r})")' >"$(echo "$build"/venv/lib/python*/site-packages)/given.pth"
    touch "$build/venv/ready"
  fi
  python=$build/venv/bin/python
  "$python" -m pip install --quiet --disable-pip-version-check "$@"
}

# Installs those of these requirements that cannot be imported.
need() {
  local missing
  missing=$("$python" -c '
import importlib.util, re, sys
print(*(r for r in sys.argv[1:] if not importlib.util.find_spec(re.split("[<>]", r)[0].replace("-", "_"))))' "$@")
  [[ -z $missing ]] || install $missing
}

# Where no nvcc suits torch, fetches NVIDIA's compiler wheels, unless nothing here could run what they compile.
find_nvcc() {
  local toolkit=tools/build_backend/toolkit.py cuda wheels
  cuda=$("$python" $toolkit lacking)
  [[ -n $cuda ]] || return 0
  if [[ -z ${SDPA_MEMEFF_CUDA:-}${TORCH_CUDA_ARCH_LIST:-} && ${CMAKE_ARGS:-} != *SDPA_MEMEFF_CUDA* ]] &&
    "$python" -c 'import torch; raise SystemExit(torch.cuda.is_available())'; then
    echo "With no GPU and no nvcc for CUDA $cuda, only the CPU kernels are built. SDPA_MEMEFF_CUDA=ON builds them all."
    SDPA_MEMEFF_CUDA=OFF
    return
  fi
  wheels=$("$python" $toolkit wheels "$cuda")
  [[ -z $wheels ]] || install "$wheels"
  CUDACXX=$("$python" $toolkit link "$cuda" "$build/toolkit")
  [[ -z $CUDACXX ]] || export CUDACXX
}

build_library() {
  need 'torch>=2.11,<2.15' numpy
  find_nvcc
  command -v ninja >/dev/null || install ninja
  printf 'cmake version 3.25.2\n%s\n' "$(cmake --version 2>/dev/null | head -1)" | sort -CV || install 'cmake>=3.25.2'
  hash -r
  # The switch is always given, or CMake would remember an OFF from an earlier run.
  cmake -S . -B "$build/library" -G Ninja -DPython_EXECUTABLE="$python" -DSDPA_MEMEFF_CUDA="${SDPA_MEMEFF_CUDA:-ON}" \
    ${CMAKE_ARGS:-}
  cmake --build "$build/library"
  # Also when nothing was rebuilt, since the last build may have been for another torch.
  cp --remove-destination "$build/library/libsdpa_memeff.so" python/sdpa_memeff/
  export PYTHONPATH=$PWD/python${PYTHONPATH:+:$PYTHONPATH}
}
