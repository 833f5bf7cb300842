from support import output, python


def test_importing_leaves_pytorch_unimported():
    assert output(*python("import sys; from vramp.torch import offload; print('torch' in sys.modules)")) == "False\n"
