#!/usr/bin/env bash
# Installs the workbench in a fresh environment, and uses it outside the checkout as a new user would.
# It builds a wheel, unless it is given what pip should install, such as git+file:///path/to/a/clone.
# With UV set to the path of uv, that takes the place of pip.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'kill $(jobs -p) 2>/dev/null || true; wait; rm -rf "$scratch"' EXIT
cd "$scratch"
unset PYTHONPATH
export JUPYTER_CONFIG_DIR=$scratch/jupyter JUPYTER_DATA_DIR=$scratch/jupyter

"${PYTHON:-python3}" -m venv ${UV:+--without-pip} env
export PATH=$scratch/env/bin:$PATH
if [ -n "${UV:-}" ]; then
  [ $# -gt 0 ] || "$UV" build --quiet --python env --wheel --out-dir . "$checkout"
  "$UV" pip install --quiet --python env "${1:-$(echo ./*.whl)}"
else
  [ $# -gt 0 ] || pip wheel --quiet --no-deps "$checkout"
  pip install --quiet --no-compile "${1:-$(echo ./*.whl)}"
fi

workbench bench random:tiny --prompt 16 --tokens 8 --repeats 2 --out first >/dev/null
grep -q ',ok,' first/runs.csv
workbench plan random:llama-1b --vram 1.5GiB --machine h200 >plan.txt
grep -q '^llama-server ' plan.txt

workbench lab --no-browser --allow-root --ip=127.0.0.1 >lab.log 2>&1 &
for _ in $(seq 360); do
  grep -q 'is running at' lab.log && break
  sleep 0.5
done
grep 'is running at' lab.log || { cat lab.log; exit 1; }
diff <(cd "$checkout/notebooks" && ls -- *.ipynb) <(ls workbench-notebooks/notebooks)
diff -r "$checkout/data/examples" env/lib/*/site-packages/workbench/examples/data/examples
jupyter execute workbench-notebooks/notebooks/03_*.ipynb
echo "The installed workbench runs bench, plan and lab."
