#!/usr/bin/env bash
# Installs VeOmni in a new environment that also has all of covey's packages, which stay as they are.
#
#     tests/build_veomni.sh FOLDER [COVEYS_PYTHON]
set -euo pipefail

VERSION=0.1.12
folder=$(realpath -m "${1:?Name a folder for the new environment.}")
base=${2:-.venv/bin/python}
python=$folder/bin/python

packages_of() { "$1" -c 'import sysconfig; print(sysconfig.get_path("purelib"))'; }

"$base" -m venv --without-pip "$folder"
echo "import site; site.addsitedir('$(packages_of "$base")')" > "$(packages_of "$python")/covey_environment.pth"
torch=$("$python" -c 'from importlib.metadata import version; print(version("torch"))')
"$python" -m pip install --quiet --no-compile "veomni==$VERSION" "torch==$torch"
# PyPI's torchvision fails beside torch's CPU build, and takes Transformers with it. The adapter needs neither of these.
[[ $torch != *+cpu ]] || "$python" -m pip uninstall --quiet --yes timm torchvision
echo "Now run: $python -m pytest tests/test_trainers.py tests/test_veomni.py -m ''"
