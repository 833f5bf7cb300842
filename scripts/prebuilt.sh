# Sourced from the repository's root: points Python and the tests at prebuilt/, bringing it up to date if it can.

if command -v cargo >/dev/null; then
    scripts/prebuild
elif [ ! -f prebuilt/libvramp.so ]; then
    echo "There is no cargo here. Run scripts/prebuild where there is, and copy prebuilt/ to this folder." >&2
    exit 1
fi
export VRAMP_BUILD_DIR="$PWD/prebuilt" VRAMP_LIBRARY="$PWD/prebuilt/libvramp.so"
export PYTHONPATH="$PWD/python${PYTHONPATH:+:$PYTHONPATH}"
