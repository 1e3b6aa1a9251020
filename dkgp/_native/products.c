/* Batches of small float64 products, for AMD processors with AVX-512, where MKL uses only half of the vectors' width. */

#if defined(__AVX512F__)
#include <immintrin.h>

enum { ROWS = 6, MOST_VECTORS = 4 };

/* A tile of up to six rows stays in registers. Its last vector is masked, and spare rows repeat the last one. */
static inline __attribute__((always_inline)) void tile(const int vectors, const double *a, long down, long along,
                                                       const double *b, double *c, long rows, long k, long n,
                                                       __mmask8 last, long add) {
    __m512d sums[ROWS][MOST_VECTORS], row[MOST_VECTORS];
    long offsets[ROWS];
#pragma GCC unroll 6
    for (int i = 0; i < ROWS; i++) {
        offsets[i] = down * (i < rows ? i : rows - 1);
#pragma GCC unroll 4
        for (int j = 0; j < vectors; j++) sums[i][j] = _mm512_setzero_pd();
    }
    for (long p = 0; p < k; p++, a += along, b += n) {
#pragma GCC unroll 4
        for (int j = 0; j < vectors; j++) row[j] = _mm512_maskz_loadu_pd(j == vectors - 1 ? last : 255, b + 8 * j);
#pragma GCC unroll 6
        for (int i = 0; i < ROWS; i++) {
            __m512d factor = _mm512_set1_pd(a[offsets[i]]);
#pragma GCC unroll 4
            for (int j = 0; j < vectors; j++) sums[i][j] = _mm512_fmadd_pd(factor, row[j], sums[i][j]);
        }
    }
#pragma GCC unroll 6
    for (int i = 0; i < ROWS; i++)
#pragma GCC unroll 4
        for (int j = 0; j < vectors; j++) {
            __mmask8 mask = i >= rows ? 0 : j == vectors - 1 ? last : 255;
            double *place = c + i * n + 8 * j;
            _mm512_mask_storeu_pd(place, mask, sums[i][j] + _mm512_maskz_loadu_pd(add ? mask : 0, place));
        }
}

/* c = a b, or c += a b. a has the strides (next, down, along); b and c are contiguous. */
void multiply(const double *a, const double *b, double *c, long count, long m, long k, long n, long next, long down,
              long along, long add, long threads) {
    long vectors = (n + 7) / 8, panels = (vectors + MOST_VECTORS - 1) / MOST_VECTORS;
#pragma omp parallel for collapse(2) num_threads(threads)
    for (long entry = 0; entry < count; entry++)
        for (long i = 0; i < m; i += ROWS)
            for (long panel = 0; panel < panels; panel++) {
                long first = vectors * panel / panels, end = vectors * (panel + 1) / panels;
                __mmask8 last = end == vectors && n % 8 ? (1 << n % 8) - 1 : 255;
                const double *left = a + entry * next + i * down, *right = b + entry * k * n + 8 * first;
                double *out = c + (entry * m + i) * n + 8 * first;
                switch (end - first) {
                case 1: tile(1, left, down, along, right, out, m - i, k, n, last, add); break;
                case 2: tile(2, left, down, along, right, out, m - i, k, n, last, add); break;
                case 3: tile(3, left, down, along, right, out, m - i, k, n, last, add); break;
                default: tile(4, left, down, along, right, out, m - i, k, n, last, add);
                }
            }
}

int is_faster(void) { return __builtin_cpu_is("amd"); }
#else
int is_faster(void) { return 0; }
#endif
