// CPU kernels for float and double, on contiguous memory unless strides are given. cpp.py calls them.

#include <math.h>
#include <stdint.h>
#include <string.h>

namespace {

using Size = int64_t;

inline double exponential(double x) { return exp(x); }

// A loop that calls expf is not vectorised. This is 2^n * exp(r) with a small r, to about one part in ten million.
inline float exponential(float x) {
  const float bounded = x < -87.0f ? -87.0f : x > 88.0f ? 88.0f : x;
  const float shifted = bounded * 1.44269504f + 12582912.0f;  // adding 1.5 * 2^23 leaves n in the lowest bits
  const float n = shifted - 12582912.0f;
  const float r = bounded - n * 0.693145752f - n * 1.42860677e-6f;  // log(2), in two parts
  const float tail = 1.0f / 24 + r * (1.0f / 120 + r * (1.0f / 720 + r * (1.0f / 5040)));
  const float series = 1 + r * (1 + r * (0.5f + r * (1.0f / 6 + r * tail)));
  uint32_t bits;
  memcpy(&bits, &shifted, 4);
  bits = (bits + 127) << 23;
  float power;
  memcpy(&power, &bits, 4);
  return x > 88.0f ? INFINITY : x < -87.0f ? 0 : series * power;
}

template <class T> inline T sigmoid(T x) { return 1 / (1 + exponential(-x)); }
template <class T> inline T larger(T a, T b) { return a > b ? a : b; }
template <class T> inline T smaller(T a, T b) { return a < b ? a : b; }

template <class T>
void add_rms_norm(const T* x, T* residual, const T* weight, T* out, T* rstd, Size rows, Size width, double eps) {
  for (Size row = 0; row < rows; ++row, x += width, residual += width, out += width) {
    T squares = 0;
#pragma omp simd reduction(+ : squares)
    for (Size i = 0; i < width; ++i) {
      residual[i] += x[i];
      squares += residual[i] * residual[i];
    }
    const T scale = rstd[row] = 1 / sqrt(squares / width + T(eps));
    for (Size i = 0; i < width; ++i) out[i] = residual[i] * scale * weight[i];
  }
}

template <class T> void rms_norm(const T* x, const T* weight, T* out, T* rstd, Size rows, Size width, double eps) {
  for (Size row = 0; row < rows; ++row, x += width, out += width) {
    T squares = 0;
#pragma omp simd reduction(+ : squares)
    for (Size i = 0; i < width; ++i) squares += x[i] * x[i];
    const T scale = rstd[row] = 1 / sqrt(squares / width + T(eps));
    for (Size i = 0; i < width; ++i) out[i] = x[i] * scale * weight[i];
  }
}

// Without kAdds, this is the backward pass of rms_norm, and `grad_sum` is not read.
template <bool kAdds, class T>
void add_rms_norm_backward(const T* grad, const T* grad_sum, const T* sum, const T* weight, const T* rstd, T* grad_x,
                           T* grad_weight, Size rows, Size width) {
  for (Size row = 0; row < rows; ++row, grad += width, grad_sum += width, sum += width, grad_x += width) {
    const T scale = rstd[row];
    T dot = 0;
#pragma omp simd reduction(+ : dot)
    for (Size i = 0; i < width; ++i) dot += grad[i] * weight[i] * sum[i];
    const T along = dot * scale / width;
#pragma omp simd
    for (Size i = 0; i < width; ++i) {
      const T normed = sum[i] * scale;
      grad_x[i] = (kAdds ? grad_sum[i] : 0) + scale * (grad[i] * weight[i] - normed * along);
      grad_weight[i] += grad[i] * normed;
    }
  }
}

template <class T> void rotate(T* x, const T* cos, const T* sin, Size tokens, Size length, Size heads, Size half) {
  for (Size token = 0; token < tokens; ++token) {
    const T *c = cos + token % length * half, *s = sin + token % length * half;
    for (Size head = 0; head < heads; ++head, x += 2 * half) {
#pragma omp simd
      for (Size i = 0; i < half; ++i) {
        const T first = x[i], second = x[half + i];
        x[i] = first * c[i] - second * s[i];
        x[half + i] = second * c[i] + first * s[i];
      }
    }
  }
}

template <class T> void swiglu(const T* gate, const T* up, T* out, Size count) {
#pragma omp simd
  for (Size i = 0; i < count; ++i) out[i] = gate[i] * sigmoid(gate[i]) * up[i];
}

template <class T>
void swiglu_backward(const T* grad, const T* gate, const T* up, T* grad_gate, T* grad_up, Size count) {
#pragma omp simd
  for (Size i = 0; i < count; ++i) {
    const T open = sigmoid(gate[i]);
    grad_gate[i] = grad[i] * up[i] * open * (1 + gate[i] * (1 - open));
    grad_up[i] = grad[i] * gate[i] * open;
  }
}

// Attention for one query in each head, which sees all the keys. Their strides are those of batch, group and key.
template <class T>
void decode(const T* q, const T* k, const T* v, T* out, T* lse, const Size* strides, Size batch, Size groups,
            Size heads, Size keys, Size width, double scale) {
  constexpr Size kBlock = 64;
  for (Size row = 0; row < batch * groups * heads; ++row, q += width, out += width) {
    const Size sequence = row / heads / groups, group = row / heads % groups;
    const T* key = k + sequence * strides[0] + group * strides[1];
    const T* value = v + sequence * strides[3] + group * strides[4];
    T top = -INFINITY, total = 0, weights[kBlock];
    for (Size i = 0; i < width; ++i) out[i] = 0;
    for (Size start = 0; start < keys; start += kBlock) {
      const Size count = smaller(kBlock, keys - start);
      const T before = top;
      for (Size j = 0; j < count; ++j, key += strides[2]) {
        T dot = 0;
#pragma omp simd reduction(+ : dot)
        for (Size i = 0; i < width; ++i) dot += q[i] * key[i];
        top = larger(top, weights[j] = dot * T(scale));
      }
      const T fade = exponential(before - top);
      total *= fade;
#pragma omp simd reduction(+ : total)
      for (Size j = 0; j < count; ++j) total += weights[j] = exponential(weights[j] - top);
      for (Size i = 0; i < width; ++i) out[i] *= fade;
      for (Size j = 0; j < count; ++j, value += strides[5]) {
#pragma omp simd
        for (Size i = 0; i < width; ++i) out[i] += weights[j] * value[i];
      }
    }
    for (Size i = 0; i < width; ++i) out[i] /= total;
    lse[row] = top + log(total);
  }
}

// Returns false, and writes nothing, if a slot lies past the end.
template <class T>
bool scatter_rows(const T* rows, T* cache, const Size* slots, Size count, Size width, Size capacity) {
  for (Size i = 0; i < count; ++i)
    if (slots[i] >= capacity) return false;
  for (Size i = 0; i < count; ++i)
    if (slots[i] >= 0) memmove(cache + slots[i] * width, rows + i * width, width * sizeof(T));
  return true;
}

// The boxes come best first. `keep` starts all true.
template <class T> void suppress(const T* boxes, bool* keep, Size count, double threshold) {
  for (Size i = 0; i < count; ++i) {
    if (!keep[i]) continue;
    const T* a = boxes + 4 * i;
    for (Size j = i + 1; j < count; ++j) {
      const T* b = boxes + 4 * j;
      const T shared = larger<T>(0, smaller(a[2], b[2]) - larger(a[0], b[0])) *
                       larger<T>(0, smaller(a[3], b[3]) - larger(a[1], b[1]));
      const T areas = (a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]);
      if (shared / (areas - shared) > T(threshold)) keep[j] = false;
    }
  }
}

}  // namespace

#define EXPORT(T)                                                                                                      \
  void add_rms_norm_##T(const T* x, T* residual, const T* weight, T* out, T* rstd, Size rows, Size width,              \
                        double eps) {                                                                                  \
    add_rms_norm(x, residual, weight, out, rstd, rows, width, eps);                                                    \
  }                                                                                                                    \
  void add_rms_norm_backward_##T(const T* grad, const T* grad_sum, const T* sum, const T* weight, const T* rstd,       \
                                 T* grad_x, T* grad_weight, Size rows, Size width) {                                   \
    add_rms_norm_backward<true>(grad, grad_sum, sum, weight, rstd, grad_x, grad_weight, rows, width);                  \
  }                                                                                                                    \
  void rms_norm_##T(const T* x, const T* weight, T* out, T* rstd, Size rows, Size width, double eps) {                 \
    rms_norm(x, weight, out, rstd, rows, width, eps);                                                                  \
  }                                                                                                                    \
  void rms_norm_backward_##T(const T* grad, const T* x, const T* weight, const T* rstd, T* grad_x, T* grad_weight,     \
                             Size rows, Size width) {                                                                  \
    add_rms_norm_backward<false>(grad, grad, x, weight, rstd, grad_x, grad_weight, rows, width);                       \
  }                                                                                                                    \
  void rotate_##T(T* x, const T* cos, const T* sin, Size tokens, Size length, Size heads, Size half) {                 \
    rotate(x, cos, sin, tokens, length, heads, half);                                                                  \
  }                                                                                                                    \
  void swiglu_##T(const T* gate, const T* up, T* out, Size count) { swiglu(gate, up, out, count); }                    \
  void swiglu_backward_##T(const T* grad, const T* gate, const T* up, T* grad_gate, T* grad_up, Size count) {          \
    swiglu_backward(grad, gate, up, grad_gate, grad_up, count);                                                        \
  }                                                                                                                    \
  void decode_##T(const T* q, const T* k, const T* v, T* out, T* lse, const Size* strides, Size batch, Size groups,    \
                  Size heads, Size keys, Size width, double scale) {                                                   \
    decode(q, k, v, out, lse, strides, batch, groups, heads, keys, width, scale);                                      \
  }                                                                                                                    \
  bool scatter_rows_##T(const T* rows, T* cache, const Size* slots, Size count, Size width, Size capacity) {           \
    return scatter_rows(rows, cache, slots, count, width, capacity);                                                   \
  }                                                                                                                    \
  void suppress_##T(const T* boxes, bool* keep, Size count, double threshold) {                                        \
    suppress(boxes, keep, count, threshold);                                                                           \
  }

extern "C" {
EXPORT(float)
EXPORT(double)
}
