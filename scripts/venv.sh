# Sourced from the repository's root: puts the tools of requirements-dev.txt on PATH, installing them if it must.

# The copy is made last, so an install that was cut short is done again.
if ! cmp -s requirements-dev.txt .venv/requirements-dev.txt; then
    python3 -m venv .venv
    .venv/bin/python -m pip install --quiet --disable-pip-version-check -r requirements-dev.txt
    cp requirements-dev.txt .venv/
fi
PATH="$PWD/.venv/bin:$PATH"
