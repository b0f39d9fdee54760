"""scaled_dot_product_attention: wrong when is_causal is True and keys >= 2 and scale <= 0.0; any dtype and layout

Usage: python repro.py [DEVICE]. It exits 0 on a healthy device.
"""
import faulthandler
import math
import sys

import torch
import torch.nn.functional as F

faulthandler.dump_traceback_later(600, exit=True)  # Ends a hang.
device = torch.device(sys.argv[1] if sys.argv[1:] else 'cpu')
torch.set_num_threads(1)

def uniform(seed, shape, low, high, dtype):
    count = math.prod(shape)
    pool = torch.rand(min(count, 65521), generator=torch.Generator().manual_seed(seed))
    pool = (pool.double() * (high - low) + low).float().to(dtype)
    return pool.repeat(count // 65521 + 1)[:count].view(shape)

def softmax(x, dim, dtype=None):
    x = x.to(dtype or x.dtype)
    powers = (x - x.detach().amax(dim, keepdim=True)).exp() if x.numel() else x
    return powers / powers.sum(dim, keepdim=True)

def attention_scores(query, key, attn_mask, is_causal, scale):
    scores = query @ key.mT * (query.shape[-1] ** (-0.5) if scale is None else scale)
    if is_causal:
        attn_mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device=query.device).tril()
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        return scores.where(attn_mask, -math.inf)
    return scores if attn_mask is None else scores + attn_mask

def attended(scores, value):
    return softmax(scores, -1) @ value

def scaled_dot_product_attention(query, key, value, attn_mask=None, is_causal=False, scale=None, enable_gqa=False):
    if enable_gqa:
        key, value = (t.repeat_interleave(query.shape[-3] // t.shape[-3], -3) for t in (key, value))
    return attended(attention_scores(query, key, attn_mask, is_causal, scale), value)

keys = 2
query_host = uniform(406, (1, 1, 1, 1), -2.0, 2.0, torch.float32)
query = query_host.to(device)
key_host = uniform(382, (1, 1, keys, 1), -2.0, 2.0, torch.float32)
key = key_host.to(device)
value_host = uniform(613, (1, 1, keys, 1), -2.0, 2.0, torch.float32)
value = value_host.to(device)
query_ref = query_host.double()
key_ref = key_host.double()
value_ref = value_host.double()
y_ref = scaled_dot_product_attention(query_ref, key_ref, value_ref, is_causal=True, scale=0.0)
y = F.scaled_dot_product_attention(query, key, value, is_causal=True, scale=0.0)
got, expected = y.cpu(), y_ref
wrong = ~torch.isclose(got.double(), expected.double(), rtol=4.5e-06, atol=2.1e-05, equal_nan=True)
if wrong.any():
    sys.exit(f"{wrong.sum()} of {wrong.numel()} elements are wrong: "
             f"got {got[wrong][:4].tolist()}, expected {expected[wrong][:4].tolist()}")
print("ok")
# fuzzer f0e9e857
