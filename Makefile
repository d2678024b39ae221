PYTHON ?= python3

# "cuda12" or "cuda13" where there is an NVIDIA driver, else empty.
CUDA := $(shell nvidia-smi 2>/dev/null | sed -n 's/.*CUDA[A-Z ]* Version: \([0-9]*\).*/\1/p' | sed 's/1[4-9]/13/; s/^/cuda/' | grep -E 'cuda1[23]')
comma := ,
WITH_CUDA := $(if $(CUDA),$(comma)$(CUDA))

# For the peers' downloads: httpcore2 2.19 cannot connect under a timeout of over 24 days.
export HF_HUB_ETAG_TIMEOUT := 300

.PHONY: demo test test-peers test-kernels test-cupy bench gpu-report

demo: .venv/.user
	.venv/bin/rustingbrain train --demo --out runs/demo --overwrite

test: .venv/.dev
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports --no-logo
	.venv/bin/pytest -q -n auto --maxprocesses 8

test-peers: .venv-peers/.ready
	.venv-peers/bin/pytest -q tests/peers

# Once with the newest Triton and cuDNN, and once with Triton 3.6 and cuDNN 9.19, which PyTorch 2.11 installs.
test-kernels: .venv/.dev .venv/.nvrtc .venv/cublas .venv/cudnn-newest .venv/cudnn-9.19 .venv/nccl .venv/triton-3.6
	PYTHONPATH=.venv/cudnn-newest:.venv/nccl LD_LIBRARY_PATH=.venv/cudnn-newest/nvidia/cudnn/lib:.venv/cublas/nvidia/cu13/lib \
		.venv/bin/pytest -q -n auto -m kernels tests/cuda
	PYTHONPATH=.venv/triton-3.6:.venv/cudnn-9.19:.venv/nccl LD_LIBRARY_PATH=.venv/cudnn-9.19/nvidia/cudnn/lib:.venv/cublas/nvidia/cu13/lib \
		.venv/bin/pytest -q -n auto -m kernels tests/cuda

# The real CuPy, nvmath, NVRTC and Triton on a mock driver. It needs Linux on x86-64, g++ and nm.
test-cupy: .venv/.dev .venv/.nvrtc
	.venv/bin/pytest -q -n auto --maxprocesses 4 tests/cuda/mock

# These two variables hold BLAS to an older kernel, which would flatter us.
bench: .venv-peers/.ready
	env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE .venv-peers/bin/pytest -q bench $(if $(ONLY),-k '$(ONLY)') \
		$(if $(SHAKESPEARE),--shakespeare='$(SHAKESPEARE)')

# With REPORT_PYTHON=python3 it uses that Python's own packages, and installs nothing.
gpu-report: $(if $(REPORT_PYTHON),,.venv-peers/.ready)
	$(or $(REPORT_PYTHON),.venv-peers/bin/python) -m bench.gpu_report --only '$(ONLY)' $(if $(REHEARSE),--rehearse) \
		$(if $(SHAKESPEARE),--text='$(SHAKESPEARE)')

.venv/bin/pip .venv-peers/bin/pip:
	$(PYTHON) -m venv $(@:/bin/pip=)

.venv/.user: pyproject.toml | .venv/bin/pip
	.venv/bin/pip install -q -e '.$(if $(CUDA),[$(CUDA)])'
	touch $@

# The contract tests read CuPy's own source, so without a driver they still get CuPy, less its CUDA libraries.
.venv/.dev: pyproject.toml | .venv/bin/pip
	.venv/bin/pip install -q -e '.[dev$(WITH_CUDA)]' $(if $(CUDA),,"cupy-cuda13x>=14.2; sys_platform == 'linux'")
	touch $@

# CuPy compiles its own kernels with these. With a driver they came with the CUDA extra.
.venv/.nvrtc: | .venv/.dev
	$(if $(CUDA),,.venv/bin/pip install -q 'cuda-toolkit[cudart,nvrtc]==13.*')
	touch $@

.venv/triton-3.6: | .venv/bin/pip
	.venv/bin/pip install -q --no-deps --target $@ 'triton==3.6.*'

.venv/cudnn-newest: | .venv/bin/pip
	.venv/bin/pip install -q --no-deps --target $@ 'nvidia-cudnn-frontend==1.28.*' 'nvidia-cudnn-cu13<10'

.venv/cudnn-9.19: | .venv/bin/pip
	.venv/bin/pip install -q --no-deps --target $@ 'nvidia-cudnn-frontend==1.27.*' 'nvidia-cudnn-cu13==9.19.0.*'

# cuDNN builds no plan without it.
.venv/cublas: | .venv/bin/pip
	.venv/bin/pip install -q --no-deps --target $@ 'nvidia-cublas==13.*'

.venv/nccl: | .venv/bin/pip
	.venv/bin/pip install -q --no-deps --target $@ 'nvidia-nccl-cu13>=2.27.7,<3'

# PyTorch pins its own Triton, so peers have their own environment.
.venv-peers/.ready: pyproject.toml | .venv-peers/bin/pip
	.venv-peers/bin/pip install -q -e '.[peers$(WITH_CUDA)]'
	touch $@
