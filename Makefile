PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test doc

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@

demo: .venv/installed
	$(BIN)/dipy_simulate_nlc --out_dir demo/scan --force
	$(BIN)/dipy_fit_nlc demo/scan/dwi.nii.gz demo/scan/dwi.bval --out_dir demo/maps --force
	@echo "Open demo/maps/report.html, or the picture demo/maps/maps.png"

doc: .venv/installed
	$(BIN)/sphinx-build --quiet --fail-on-warning doc doc/_build

test: .venv/installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	OMP_NUM_THREADS=1 $(BIN)/pytest -W error --numprocesses 2 --dist worksteal
