#!/bin/sh
# Installs HEAD outside the checkout, from a wheel and from a git URL, with no extras, and runs the README's
# examples with nothing but the environment on the PATH, so with no C compiler.
#
#   tests/robustness/install.sh python3.11 python3.12 python3.13
set -eu
root=$(git -C "$(dirname "$0")" rev-parse --show-toplevel)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
url="git+file://$root@$(git -C "$root" rev-parse HEAD)"

git -C "$root" show HEAD:README.md | sed -n '/^```python$/,/^```$/{/^```/!p}' >"$work/readme.py"
git -C "$root" show HEAD:examples/attention.mlir >"$work/attention.mlir"
"$1" -m pip wheel --quiet --no-deps --wheel-dir "$work" "$url"

for python in "$@"; do
    bin=$work/environment/bin
    "$python" -m venv --clear "$work/environment"
    for source in "$work"/*.whl "$url"; do
        "$bin/pip" install --quiet --disable-pip-version-check "$source"
        (
            cd "$work"
            export PATH="$bin" PYTHONPATH='' CACHEDB="$work/cache" CACHELEVEL=0
            python -W error readme.py
            tolk-run attention.mlir --check --bench --report report.html
            tolk-opt attention.mlir --emit asm --target sm_90a
        ) >"$work/output"
        grep -q 'within bounds' "$work/output"
        echo "passed: $("$bin/python" --version) from $source"
        "$bin/pip" uninstall --quiet --yes tolk-mlir
    done
done
