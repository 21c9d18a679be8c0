# shellcheck shell=bash
# Shared by the scripts. `ensure_venv [dev]` makes .venv ready and puts it first on PATH.
# Set PYTHON to choose the interpreter.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd -P)
venv=$root/.venv

fail() {
  echo "${0##*/}: $*" >&2
  exit 1
}

# Prints why this interpreter cannot run the server, or nothing if it can.
python_problem() {
  "$1" - 2>/dev/null <<'PYTHON' || echo "it does not run"
import importlib, os, sys, sysconfig

version = "%d.%d" % sys.version_info[:2]
if not (3, 10) <= sys.version_info[:2] <= (3, 12):
    print("it is Python " + version)
    sys.exit()
for module, package in ("ensurepip", "python%s-venv"), ("ssl", "python%s"), ("ctypes", "python%s"):
    try:
        importlib.import_module(module)
    except ImportError:
        print("it lacks the module %s (apt install %s)" % (module, package % version))
        sys.exit()
libdir = sysconfig.get_config_var("LIBDIR") or ""
multiarch = os.path.join(libdir, sysconfig.get_config_var("MULTIARCH") or "")
folders = os.path.join(sys.base_prefix, "lib"), libdir, multiarch
if not any(os.path.exists("%s/libpython%s.so.1.0" % (folder, version)) for folder in folders):
    print("it lacks the shared library that Triton embeds (apt install libpython%s)" % version)
PYTHON
}

find_python() {
  local candidates=(python3 python3.12 python3.11 python3.10) candidate problem problems=""
  candidates+=("${PYENV_ROOT:-$HOME/.pyenv}"/versions/3.1[0-2].*/bin/python3)
  candidates+=("$HOME"/.local/share/uv/python/cpython-3.1[0-2].*/bin/python3)
  [[ -z ${PYTHON:-} ]] || candidates=("$PYTHON")
  for candidate in "${candidates[@]}"; do
    command -v "$candidate" >/dev/null || continue
    problem=$(python_problem "$candidate")
    if [[ -z $problem ]]; then
      echo "$candidate"
      return
    fi
    problems+=$'\n'"  $candidate: $problem"
  done
  fail "found no usable Python 3.10, 3.11 or 3.12. Install one, as with" \
    "\`apt install python3.12-venv libpython3.12\` or \`uv python install 3.12\`," \
    "or point PYTHON to it.$problems"
}

# The bundled Triton's wheel exists only for these systems. Without this check pip would say
# that no such version exists.
check_system() {
  local glibc
  glibc=$(getconf GNU_LIBC_VERSION 2>/dev/null) || glibc="glibc 0"
  if [[ $(uname -s) != Linux ]] || ! printf '2.35\n%s\n' "${glibc#* }" | sort -CV; then
    fail "Triton needs Linux with glibc 2.35 or newer (Ubuntu 22.04, Debian 12)." \
      "Elsewhere, use docker/Dockerfile.cpu."
  fi
}

# A virtual environment breaks when its Python goes, or when the checkout moves.
venv_works() {
  [[ -z $(python_problem "$venv/bin/python") ]] && grep -qsF "$venv" "$venv/bin/activate"
}

ensure_venv() {
  local extra=${1:-} python wanted
  local stamp=$venv/.installed${extra:+-$extra}
  check_system
  # Two scripts may start at once, and two pips would break each other's work.
  exec 9<"$root/scripts"
  flock 9 2>/dev/null || true
  if ! venv_works; then
    [[ ! -e $venv || -f $venv/pyvenv.cfg ]] || fail "$venv is not a virtual environment; move it"
    python=$(find_python) || exit 1
    echo "Creating .venv with $("$python" --version)" >&2
    "$python" -m venv --clear "$venv"
  fi
  wanted=$(cat "$root/pyproject.toml" "$root/constraints.txt" | sha256sum)
  if [[ $(cat "$stamp" 2>/dev/null) != "$wanted" ]]; then
    echo "Installing into .venv; the first time takes a few minutes" >&2
    # In the root, since pip splits a path that holds a space or a bracket.
    (cd "$root" && pip_install --constraint constraints.txt --editable ".${extra:+[$extra]}")
    echo "$wanted" | tee "$venv/.installed" >"$stamp"
  fi
  exec 9<&-
  export VIRTUAL_ENV=$venv PATH=$venv/bin:$PATH
}

pip_install() {
  "$venv/bin/python" -m pip install --quiet --disable-pip-version-check "$@" >&2 ||
    fail "pip could not install what is needed; its message is above"
}
