/* Two layers' rules, each in one pass over a tile. `infinite_width.py` defines `real`, ROOT, ANGLE and INTEGRAL. */

#define PI ((real)3.14159265358979323846)
#define INLINE static inline __attribute__((always_inline))
#define LANES ((long)(64 / sizeof(real)))

/* With gap = 1 - |cos t|, the acute angle is sqrt(gap) ANGLE(gap). Its integral over the gap, sin t - t cos t, is
   sqrt(gap) gap INTEGRAL(gap). Both are polynomials, so the loop is vectorised. */
INLINE void row(
    long count, real *restrict nngp, real *restrict ntk, real inverse, real size,
    const real *restrict inverses, const real *restrict sizes, real leak, int tangent)
{
    const real share = (1 - leak) * (1 - leak) / (2 * PI);
#pragma omp simd
    for (long j = 0; j < count; j++) {
        real cosine = nngp[j] * inverse * inverses[j];
        cosine = cosine > 1 ? 1 : cosine;
        real gap = 1 - (cosine < 0 ? -cosine : cosine);
        gap = gap < 0 ? 0 : gap;
        real root = ROOT(gap), value = root * gap * INTEGRAL(gap) + PI * (cosine < 0 ? 0 : cosine);
        nngp[j] = value * size * sizes[j] + leak * nngp[j];
        if (tangent) {
            real angle = root * ANGLE(gap);
            ntk[j] *= leak + share * (cosine < 0 ? angle : PI - angle);
        }
    }
}

/* `Rectifier.pair`, in place. The kernels are contiguous with the shape n. The sides a and b have the strides s and t,
   of which the first leads from a side's inverse to its size. */
void rectify(real *nngp, real *ntk, const real *a, const real *b, const long *n, const long *s, const long *t,
             double leak, int threads)
{
#pragma omp parallel for collapse(6) num_threads(threads) schedule(static)
    for (long h = 0; h < n[0]; h++) for (long H = 0; H < n[1]; H++)
    for (long w = 0; w < n[2]; w++) for (long W = 0; W < n[3]; W++)
    for (long e = 0; e < n[4]; e++) for (long i = 0; i < n[5]; i++) {
        long at = (((((h * n[1] + H) * n[2] + w) * n[3] + W) * n[4] + e) * n[5] + i) * n[6];
        const real *left = a + h * s[1] + H * s[2] + w * s[3] + W * s[4] + e * s[5] + i * s[6];
        const real *right = b + h * t[1] + H * t[2] + w * t[3] + W * t[4] + e * t[5] + i * t[6];
        if (ntk)
            row(n[6], nngp + at, ntk + at, left[0], left[s[0]], right, right + t[0], leak, 1);
        else
            row(n[6], nngp + at, 0, left[0], left[s[0]], right, right + t[0], leak, 0);
    }
}

/* The dense rule for a few neighbouring pairs, on the sums of their entries at the sources. */
INLINE void mix(long count, const real *nngp, const real *ntk, real *new_nngp, real *new_ntk,
                const long *sources, long terms, long at, long start, real weight, real bias)
{
    real first[LANES] = {0}, second[LANES] = {0};
    for (long k = 0; k < terms; k++) {
#pragma omp simd
        for (long j = 0; j < count; j++) first[j] += nngp[sources[k] + start + j];
    }
    for (long k = 0; ntk && k < terms; k++) {
#pragma omp simd
        for (long j = 0; j < count; j++) second[j] += ntk[sources[k] + start + j];
    }
#pragma omp simd
    for (long j = 0; j < count; j++) new_nngp[at + start + j] = first[j] = weight * first[j] + bias;
    if (new_ntk) {
#pragma omp simd
        for (long j = 0; j < count; j++) new_ntk[at + start + j] = first[j] + weight * second[j];
    }
}

typedef struct { long length, count, size, stride, before; } Axis;

/* `Conv.propagate`, from kernels of shape (h, H, w, W, run) into new ones. H and W are 1 unless they are crossed.
   With no `ntk`, the old tangent kernel is zero. With no `new_ntk`, none is wanted. */
void convolve(const real *nngp, const real *ntk, real *new_nngp, real *new_ntk, const Axis *axes, long run,
              int crossed, double weight_variance, double bias_variance, int threads)
{
    const Axis y = axes[0], x = axes[1];
    const long tall = crossed ? y.count : 1, wide = crossed ? x.count : 1;
    const real weight = weight_variance, bias = bias_variance;
#pragma omp parallel for collapse(4) num_threads(threads) schedule(static)
    for (long h = 0; h < y.count; h++) for (long H = 0; H < tall; H++)
    for (long w = 0; w < x.count; w++) for (long W = 0; W < wide; W++) {
        long sources[y.size * x.size], terms = 0, at = (((h * tall + H) * x.count + w) * wide + W) * run;
        for (long i = -y.before; i < y.size - y.before; i++) for (long j = -x.before; j < x.size - x.before; j++) {
            unsigned long p = h * y.stride + i, P = H * y.stride + i, q = w * x.stride + j, Q = W * x.stride + j;
            if (p < y.length && q < x.length && (!crossed || (P < y.length && Q < x.length)))
                sources[terms++] =
                    run * (crossed ? ((p * y.length + P) * x.length + q) * x.length + Q : p * x.length + q);
        }
        for (long start = 0; start < run; start += LANES) {
            if (run - start >= LANES)
                mix(LANES, nngp, ntk, new_nngp, new_ntk, sources, terms, at, start, weight, bias);
            else
                mix(run - start, nngp, ntk, new_nngp, new_ntk, sources, terms, at, start, weight, bias);
        }
    }
}
