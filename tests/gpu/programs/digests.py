import hashlib


def digest(*tensors):
    return hashlib.sha256(b"".join(tensor.detach().float().cpu().numpy().tobytes() for tensor in tensors)).hexdigest()
