# Sourced by the other scripts: `use_environment FOLDER REQUIREMENT...` makes a virtual environment, installs into it
# unless that was done for this setup.cfg, and puts it first on PATH.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

use_environment() {
  local folder="$root/$1" stamp
  shift
  stamp="$folder/installed-$( (cat "$root/setup.cfg"; echo "$root" "$@") | cksum | cut -d' ' -f1)"
  if [ ! -e "$stamp" ]; then
    echo "Installing into $folder. This takes a few minutes, once." >&2
    "${PYTHON:-python3}" -m venv "$folder"
    (cd "$root" && "$folder/bin/python" -m pip install --quiet --disable-pip-version-check "$@") >&2
    touch "$stamp"
  fi
  export PATH="$folder/bin:$PATH"
}

# TensorFlow's CPU build is a third of the size, and exists for x86-64 Linux alone.
tensorflow=tf
if [ "$(uname -sm)" = "Linux x86_64" ] && ! nvidia-smi -L >/dev/null 2>&1; then
  tensorflow=tf-cpu
fi
