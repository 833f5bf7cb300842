from support import output, python, required


def test_importing_leaves_pytorch_unimported():
    assert output(*python("import sys; from vramp.torch import offload; print('torch' in sys.modules)")) == "False\n"


def test_pytorch_is_there_and_a_version_before_the_lowest_is_refused_by_name():
    required("torch")
    source = """
        import torch, vramp.torch
        torch.__version__ = torch.torch_version.TorchVersion("2.5.1+cu121")
        try:
            vramp.torch.offload(torch.nn.Linear(1, 1))
        except vramp.Error as error:
            print(error.code.name, error.message)
    """
    assert output(*python(source)) == "UNSUPPORTED vramp.torch needs PyTorch 2.6 or later, and this is 2.5.1+cu121\n"
