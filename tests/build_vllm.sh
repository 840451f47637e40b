#!/usr/bin/env bash
# Builds vLLM for an x86-64 CPU with AVX2, from its source package on PyPI, in a new environment that also has all of
# covey's packages. It needs g++ 12 or newer, and torch 2.13's CPU build in covey's environment.
# See docs/reference/engines.md.
#
#     tests/build_vllm.sh FOLDER [COVEYS_PYTHON]
set -euo pipefail

VERSION=0.30.0
folder=$(realpath -m "${1:?Name a folder for the new environment.}")
base=${2:-.venv/bin/python}
python=$folder/bin/python
source=$folder/vllm-$VERSION

packages_of() { "$1" -c 'import sysconfig; print(sysconfig.get_path("purelib"))'; }

"$base" -m venv --without-pip "$folder"
packages=$(packages_of "$python")
echo "import site; site.addsitedir('$(packages_of "$base")')" > "$packages/covey_environment.pth"

# vLLM's own build also fetches oneDNN and Rust crates, so this takes only its metadata and its Python files from it.
export VLLM_TARGET_DEVICE=empty VLLM_VERSION_OVERRIDE=$VERSION
"$python" -m pip install --quiet setuptools-scm setuptools-rust wheel
"$python" -m pip download --quiet --no-deps --no-build-isolation --no-binary vllm --dest "$folder" "vllm==$VERSION"
tar --extract --file "$source.tar.gz" --directory "$folder"
cd "$source"
"$python" -m pip install --quiet --no-compile --requirement requirements/common.txt
VLLM_VERSION_OVERRIDE=$VERSION+cpu "$python" setup.py --quiet egg_info # vLLM tells its platform by this suffix
cp --recursive vllm vllm.egg-info "$packages"

# Without oneDNN's operations, vLLM takes torch's matrix products.
sed --in-place '/^  \/\/ Quantization$/,/^#endif/d' csrc/cpu/torch_bindings.cpp
"$python" csrc/cpu/generate_cpu_attn_dispatch.py
torch=$("$python" -c 'import torch; print(torch.__path__[0])')
headers=$("$python" -c 'import sysconfig; print(sysconfig.get_path("include"))')
printf '%s\n' csrc/moe/dynamic_4bit_int_moe_cpu.cpp csrc/cpu/{cpu_attn,cpu_fused_moe,sgl-kernels/fla,mamba_cpu}.cpp \
    csrc/cpu/{activation,layernorm,mla_decode,pos_encoding,spec_decode_utils,torch_bindings,utils}.cpp |
    xargs --max-args 1 --max-procs "${JOBS:-2}" g++ -c -O1 -w -std=c++20 -fPIC -fopenmp -mavx2 -mf16c \
        -DVLLM_CPU_EXTENSION -DVLLM_NUMA_DISABLED -DTORCH_EXTENSION_NAME=_C -DPy_LIMITED_API=3 \
        -Icsrc -I"$headers" -I"$torch/include" -I"$torch/include/torch/csrc/api/include"
g++ -shared -fopenmp ./*.o -L"$torch/lib" -Wl,-rpath,"$torch/lib" -lc10 -ltorch -ltorch_cpu -o "$packages/vllm/_C.abi3.so"
for name in _C_AVX2 _C_AVX512; do # vLLM picks one of the three names by the processor
    ln --symbolic --force _C.abi3.so "$packages/vllm/$name.abi3.so"
done
echo "Now run: $python -m pytest tests/test_samplers.py tests/test_vllm.py -m ''"
