/* Cholesky factors of many small matrices, a matrix to a thread. LAPACK would take them in turn, on one thread.

Each matrix is overwritten by U, with U'U equal to it, so that the inner loops run along rows. Only its upper triangle
is read. */

#include <math.h>
#include <string.h>

enum { ROWS = 4, LANES = 4, VECTORS = 3 };
typedef double vector __attribute__((vector_size(8 * LANES), aligned(8)));

/* Take from ROWS rows, starting at `top`, what all the rows above explain of a few columns. It stays in registers. */
static inline __attribute__((always_inline)) void update(double *a, long n, long top, long left, int vectors) {
    vector sums[ROWS][VECTORS];
#pragma GCC unroll 4
    for (int r = 0; r < ROWS; r++)
#pragma GCC unroll 4
        for (int v = 0; v < vectors; v++) sums[r][v] = *(vector *)(a + (top + r) * n + left + LANES * v);
    for (const double *row = a; row < a + top * n; row += n)
#pragma GCC unroll 4
        for (int r = 0; r < ROWS; r++)
#pragma GCC unroll 4
            for (int v = 0; v < vectors; v++) sums[r][v] -= row[top + r] * *(const vector *)(row + left + LANES * v);
#pragma GCC unroll 4
    for (int r = 0; r < ROWS; r++)
#pragma GCC unroll 4
        for (int v = 0; v < vectors; v++) *(vector *)(a + (top + r) * n + left + LANES * v) = sums[r][v];
}

static void factor(double *a, long n) {
    for (long top = 0; top < n; top += ROWS) {
        long end = top + ROWS < n ? top + ROWS : n, left = top;
        for (; left + LANES * VECTORS <= n; left += LANES * VECTORS) update(a, n, top, left, VECTORS);
        for (; left + LANES <= n; left += LANES) update(a, n, top, left, 1);
        for (long i = top; i < end; i++) {
            double *own = a + i * n;
            for (long j = left; j < n; j++) {
                double sum = 0;
                for (long k = 0; k < top; k++) sum += a[k * n + i] * a[k * n + j];
                own[j] -= sum;
            }
            for (long k = top; k < i; k++) {
                double share = a[k * n + i];
#pragma omp simd
                for (long j = i; j < n; j++) own[j] -= share * a[k * n + j];
            }
            double scale = 1 / sqrt(own[i]); /* a pivot that is not positive leaves NaN, which the caller looks for */
#pragma omp simd
            for (long j = i; j < n; j++) own[j] *= scale;
            memset(own, 0, 8 * i);
        }
    }
}

void factors(double *matrices, long count, long n, long threads) {
#pragma omp parallel for num_threads(threads) schedule(dynamic)
    for (long i = 0; i < count; i++) factor(matrices + i * n * n, n);
}
