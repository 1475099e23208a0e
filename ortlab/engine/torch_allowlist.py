"""The `aten` overloads that a node of a model file may call.

Each computes tensors from tensors, and checks its indices; `torch_preconditions` has the checks of
other arguments that some lack. Run `tests/deployment/torch_fuzzing.py` on a new entry. A schema
without mutation is not sufficient. Do not add an operator that accesses files or prints
(`from_file`, `_print`), takes raw strides (`as_strided`, `_reshape_alias`), or may use a tensor's
values as unchecked indices (`_unsafe_index`, `ctc_loss`, `embedding_bag`, `fractional_max_pool2d`,
`segment_reduce`, `linalg_ldl_solve`).
"""

import re

from ortlab.errors import ModelError

GENERATED_DOMAIN = "ortlab.torch"
GENERATED_VERSION = 1

# A name without a dot is the default overload.
_NAMES = """
    cholesky_inverse cholesky_solve geqrf inverse linalg_cholesky linalg_cholesky_ex
    linalg_det linalg_eig linalg_eigh linalg_eigvals linalg_eigvalsh linalg_householder_product
    linalg_inv linalg_inv_ex linalg_ldl_factor linalg_ldl_factor_ex linalg_lu
    linalg_lu_factor linalg_lu_factor_ex linalg_matrix_exp linalg_pinv.atol_rtol_tensor linalg_qr
    linalg_slogdet linalg_solve linalg_solve_ex linalg_solve_triangular linalg_svd linalg_svdvals
    linalg_lstsq linalg_lu_solve linalg_matrix_sqrth linalg_polar linalg_tensorinv logdet lu_unpack
    ormqr triangular_solve

    cummax cummin cumprod cumsum histc histogram.bin_ct histogram.bins_tensor index_reduce kthvalue
    logcumsumexp masked_select median median.dim mode nanmedian nanmedian.dim nonzero_static put
    scatter.reduce scatter.value_reduce scatter_reduce.two searchsorted.Scalar searchsorted.Tensor
    sort sort.stable topk unique_consecutive unique_dim unique_dim_consecutive nonzero histogramdd
    histogramdd.int_bins histogramdd.TensorList_bins

    amax amin argmax argmin max max.dim mean mean.dim min min.dim prod prod.dim_int sum
    sum.dim_IntList std.correction std_mean.correction var.correction var_mean.correction
    all all.dim all.dims any any.dim any.dims hash_tensor linalg_vector_norm

    acos acosh asin asinh atan atan2 atanh cos cosh erf erfc exp expm1 log log1p sin sinh tan tanh
    ceil floor round sign trunc celu elu gelu hardsigmoid hardswish leaky_relu mish relu selu
    softplus maximum minimum pow.Scalar pow.Tensor_Scalar pow.Tensor_Tensor addmm bmm mm
    __lshift__.Tensor __rshift__.Tensor copysign.Scalar copysign.Tensor fmax fmin frexp.Tensor gcd
    hypot lcm nextafter signbit

    digamma erfinv i0 igamma igammac lgamma polygamma special_airy_ai special_bessel_j0
    special_bessel_j1 special_bessel_y0 special_bessel_y1 special_erfcx special_i0e special_i1
    special_i1e special_log_ndtr special_modified_bessel_i0 special_modified_bessel_i1
    special_modified_bessel_k0 special_modified_bessel_k1 special_ndtri
    special_scaled_modified_bessel_k0 special_scaled_modified_bessel_k1 special_spherical_bessel_j0
    special_zeta special_zeta.other_scalar special_zeta.self_scalar

    fft_fft fft_fft2 fft_fftn fft_hfft fft_hfft2 fft_hfftn fft_ifft fft_ifft2 fft_ifftn fft_ihfft
    fft_ihfft2 fft_ihfftn fft_irfft fft_irfft2 fft_irfftn fft_rfft fft_rfft2 fft_rfftn
    fft_fftfreq fft_rfftfreq bartlett_window bartlett_window.periodic blackman_window.periodic
    hamming_window.periodic hamming_window.periodic_alpha hamming_window.periodic_alpha_beta
    kaiser_window kaiser_window.beta kaiser_window.periodic

    adaptive_avg_pool2d adaptive_avg_pool3d adaptive_max_pool2d adaptive_max_pool3d cdist conv_tbc
    convolution grid_sampler grid_sampler_3d pdist avg_pool2d avg_pool3d _upsample_bilinear2d_aa

    binomial poisson randperm
"""
_POLYNOMIALS = """
    chebyshev_polynomial_t chebyshev_polynomial_u chebyshev_polynomial_v chebyshev_polynomial_w
    shifted_chebyshev_polynomial_t shifted_chebyshev_polynomial_u shifted_chebyshev_polynomial_v
    shifted_chebyshev_polynomial_w hermite_polynomial_h hermite_polynomial_he laguerre_polynomial_l
    legendre_polynomial_p
"""

# As `str` formats an overload, which is also the op type of its node.
ALLOWED_OVERLOADS = frozenset(
    [f"aten.{name}" if "." in name else f"aten.{name}.default" for name in _NAMES.split()]
    + [
        f"aten.special_{name}.{overload}"
        for name in _POLYNOMIALS.split()
        for overload in ("default", "n_scalar", "x_scalar")
    ]
)

# Third-party overloads that the user has allowed in this process. No file can add to it.
CONSENTED_OVERLOADS: set[str] = set()

_RESERVED_NAMESPACES = ("aten", "prim", "prims", "ortlab")


def is_third_party(name: str) -> bool:
    match = re.fullmatch(r"(\w+)\.\w+\.\w+", name, re.ASCII)
    return match is not None and match[1] not in _RESERVED_NAMESPACES


def validate_operator_name(name: str) -> None:
    """Raise `ModelError` unless a node may call the overload `name`."""
    if name in ALLOWED_OVERLOADS or name in CONSENTED_OVERLOADS:
        return
    message = f"The model calls the PyTorch operator {name!r:.80}, which is not on the allowlist."
    if is_third_party(name):
        message += (
            " If a file may call it with any arguments, import its package and run "
            f"ortlab.torch.allow_operators(torch.ops.{name})."
        )
    raise ModelError(message)
