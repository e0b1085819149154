#!/bin/sh
# Install kithgraph into the directory $1, with every dependency except the cluster's own pyspark.
# The directory is relocatable. Its `python` runs on any machine that has this version of Python.
set -eu
checkout=$(cd "$(dirname "$0")/.." && pwd)
python=${PYTHON:-python3}
mkdir -p "$1"
output_directory=$(cd "$1" && pwd)
temporary_directory=$(mktemp -d)
trap 'rm -rf "$temporary_directory"' EXIT

sh "$checkout/deploy/print-requirements.sh" > "$temporary_directory/requirements.txt"
install_packages() { "$python" -m pip install --quiet --target "$output_directory/packages" "$@"; }
install_packages --no-deps "$checkout"
install_packages --upgrade --constraint "$checkout/conf/constraints.txt" \
    --requirement "$temporary_directory/requirements.txt"

version=$("$python" -c 'import sys; print("%d.%d" % sys.version_info[:2])')
cat > "$output_directory/python" <<END
#!/bin/sh
# numba keys its cache by CPU model. Every x86-64 CPU with AVX2 and BMI2 shares this target.
if [ -z "\${NUMBA_CPU_NAME:-}" ] && grep -qs '^flags.* avx2 .*bmi2' /proc/cpuinfo; then
    export NUMBA_CPU_NAME=x86-64-v3 NUMBA_CPU_FEATURES=
fi
PYTHONPATH="\$(cd "\$(dirname "\$0")" && pwd)/packages\${PYTHONPATH:+:\$PYTHONPATH}" exec python$version "\$@"
END
chmod +x "$output_directory/python"

# Compile the kernels into the package, so that executors need not.
unset NUMBA_CACHE_DIR NUMBA_CPU_NAME NUMBA_CPU_FEATURES
PATH="$(dirname "$(command -v "$python")"):$PATH" "$output_directory/python" -m kithgraph.precompile
