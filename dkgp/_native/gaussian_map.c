/* The normalised Gaussian map a b exp(g / (a b) - 1) and its gradients, for rows with lengths a and columns with b. */

/* exp(c - 1) for a cosine c, by its Taylor series about 0. */
static inline float decay(float c) {
    c = c > 1.5f ? 1.5f : c < -1.5f ? -1.5f : c;
    float high = 1.f / 720 + c * (1.f / 5040 + c * (1.f / 40320 + c * (1.f / 362880 + c * (1.f / 3628800))));
    return 0.36787944f * (1 + c * (1 + c * (0.5f + c * (1.f / 6 + c * (1.f / 24 + c * (1.f / 120 + c * high))))));
}

void values(const float *a, const float *g, const float *b, const float *over_b, float *out, long n, long m,
            long threads) {
#pragma omp parallel for num_threads(threads)
    for (long i = 0; i < n; i++) {
        float length = a[i], over_a = 1 / length;
#pragma omp simd
        for (long j = 0; j < m; j++) out[i * m + j] = length * b[j] * decay(g[i * m + j] * over_a * over_b[j]);
    }
}

/* Each thread adds its part of b's gradient to its own row of `of_b`, so the result does not depend on their timing. */
void gradients(const float *a, const float *g, const float *b, const float *over_b, const float *grad, float *of_a,
               float *of_g, float *of_b, long n, long m, long threads) {
#pragma omp parallel for num_threads(threads)
    for (long part = 0; part < threads; part++) {
        float own[m];
        for (long j = 0; j < m; j++) own[j] = 0;
        for (long i = n * part / threads; i < n * (part + 1) / threads; i++) {
            float length = a[i], over_a = 1 / length, total = 0;
#pragma omp simd reduction(+ : total)
            for (long j = 0; j < m; j++) {
                float cosine = g[i * m + j] * over_a * over_b[j], slope = grad[i * m + j] * decay(cosine);
                of_g[i * m + j] = slope;
                total += slope * (1 - cosine) * b[j];
                own[j] += slope * (1 - cosine) * length;
            }
            of_a[i] = total;
        }
        for (long j = 0; j < m; j++) of_b[part * m + j] = own[j];
    }
}
