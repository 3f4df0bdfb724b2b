# conda env create -f environment.yml, from this folder. For a CUDA 13 driver, cuda13 works too.
name: workbench
channels:
  - conda-forge
dependencies:
  - python>=3.11,<3.14
  - c-compiler
  - make
  - pip
  - pip:
      - -e .[cuda12,dev]  # cuda12 is cupy-cuda12x[ctk]
