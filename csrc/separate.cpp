// The passes of the content and style separation (Eq. 7 and 8); fdds/ops/passes.py defines them.
//
// Layout: (2N, C, H, W), contiguous or channels_last. A task owns a span of consecutive elements of the
// source half, and the same span of the target half. Spans depend on the shape alone and their sums are
// added in order. Bytes, in tensors: forward reads two and writes three; backward reads four and writes two.

#include <algorithm>
#include <numeric>
#include <optional>
#include <vector>

#include "batch.h"

namespace fdds {
namespace {

// A value for the source (a) and one for the target (b).
struct Pair {
  Vec a, b;
};

// How a half is cut into spans, such that within one the channels of the lanes repeat every `period` vectors.
// In channels_last a span is many pixels. Otherwise it is one channel of one image, or a part of that.
struct Spans {
  static constexpr int64_t kPeriods = 64;  // in a span: short float32 sums round less
  static constexpr int64_t kThreadElements = 1 << 15;
  int64_t channels, half, period, length, segment, per_segment, count;
  bool channels_last;

  explicit Spans(const Batch& x)
      : channels(x.channels), half(x.images / 2 * x.channels * x.pixels),
        channels_last(x.channels_last || x.pixels == 1) {
    STD_TORCH_CHECK(x.images % 2 == 0, "expected as many source images as target images");
    period = channels_last ? channels / std::gcd<int64_t>(channels, kLanes) : 1;
    length = kPeriods * period * kLanes;
    segment = channels_last ? half : x.pixels;
    per_segment = ceil_div(segment, length), count = half / segment * per_segment;
  }

  int64_t grain() const { return ceil_div(kThreadElements, std::min(length, segment)); }
  int64_t channel(int64_t span) const { return span / per_segment % channels; }

  // Sets `weights` to omega for each vector of the period. In channels_last every span has the same.
  void weigh(int64_t span, bool first_span, const float* omega, Pair* weights) const {
    if (!channels_last) *weights = {splat(omega[channel(span)]), splat(omega[channels + channel(span)])};
    for (int64_t i = 0; channels_last && first_span && i < period * kLanes; ++i) {
      weights[i / kLanes].a[i % kLanes] = omega[i % channels];
      weights[i / kLanes].b[i % kLanes] = omega[channels + i % channels];
    }
  }

  // Calls body(offset, elements left, place in the period) for each vector of a span.
  template <class Body>
  FDDS_INLINE void each_vector(int64_t span, Body body) const {
    const int64_t within = span % per_segment * length, start = span / per_segment * segment + within;
    const int64_t end = start + std::min(length, segment - within), wrap = period;
    int64_t i = start, phase = 0;
    for (; i + kLanes <= end; i += kLanes, phase = phase + 1 == wrap ? 0 : phase + 1) body(i, kLanes, phase);
    if (i < end) body(i, end - i, phase);
  }
};

template <class T>
FDDS_INLINE Pair load_pair(const T* data, int64_t half, int64_t i, int64_t left) {
  return data ? Pair{load(data + i, left), load(data + half + i, left)} : Pair{};
}

template <class T>
FDDS_INLINE void store_pair(T* data, int64_t half, int64_t i, int64_t left, Vec a, Vec b) {
  constexpr int64_t kCachedBytes = 2 << 20;  // in a half; ten such tensors outgrow a last-level cache
  const uintptr_t addresses = reinterpret_cast<uintptr_t>(data + i) | half * sizeof(T);
  if (half * sizeof(T) > kCachedBytes && left >= kLanes && addresses % (kLanes * sizeof(T)) == 0)
    stream(data + i, a), stream(data + half + i, b);
  else store(data + i, a, left), store(data + half + i, b, left);
}

void split(Tensor features_, Tensor s_, Tensor omega_, Tensor content_, Tensor style_, Tensor swapped_) {
  const Batch batch(s_);
  const Spans spans(batch);
  const float* omega = floats(omega_, 2 * batch.channels);
  batch.typed([&](auto* s_data) {
    const auto data = [&](const Tensor& t) { return static_cast<decltype(s_data)>(batch.alike(t).data); };
    auto *features = data(features_), *content = data(fresh(content_));
    auto *style = data(fresh(style_)), *swapped = data(fresh(swapped_));
    parallel_for(0, spans.count, spans.grain(), [&](int64_t begin, int64_t end) {
      std::vector<Pair> table(spans.period);
      Pair* const weights = table.data();
      const int64_t half = spans.half;
      for (int64_t span = begin; span < end; ++span) {
        spans.weigh(span, span == begin, omega, weights);
        spans.each_vector(span, [=](int64_t i, int64_t left, int64_t phase) __attribute__((always_inline)) {
          const Pair w = weights[phase];
          const Pair f = load_pair(features, half, i, left), s = load_pair(s_data, half, i, left);
          store_pair(content, half, i, left, w.a * s.a, w.b * s.b);
          store_pair(style, half, i, left, f.a - w.a * s.a, f.b - w.b * s.b);
          store_pair(swapped, half, i, left, f.b + w.b * (s.a - s.b), f.a - w.a * (s.a - s.b));
        });
      }
      end_streams();
    });
  });
}

void split_backward(std::optional<Tensor> d_content_, std::optional<Tensor> d_style_,
                    std::optional<Tensor> d_swapped_, Tensor s_, Tensor omega_, Tensor d_features_, Tensor d_s_,
                    Tensor d_omega_) {
  const Batch batch(s_);
  const Spans spans(batch);
  const int64_t channels = batch.channels;
  const float* omega = floats(omega_, 2 * channels);
  float* d_omega = floats(d_omega_, 2 * channels);
  const int64_t per_span = spans.channels_last ? channels : 1;  // channels, each with a sum for a and for b
  std::vector<float> partials(spans.count * per_span * 2);

  batch.typed([&](auto* s_data) {
    const auto data = [&](const std::optional<Tensor>& t) {
      return static_cast<decltype(s_data)>(t ? batch.alike(*t).data : nullptr);
    };
    auto *d_content = data(d_content_), *d_style = data(d_style_), *d_swapped = data(d_swapped_);
    auto *d_features = data(fresh(d_features_)), *d_s = data(fresh(d_s_));
    parallel_for(0, spans.count, spans.grain(), [&](int64_t begin, int64_t end) {
      std::vector<Pair> tables(2 * spans.period);
      Pair *const weights = tables.data(), *const sums = weights + spans.period;
      const int64_t half = spans.half;
      for (int64_t span = begin; span < end; ++span) {
        spans.weigh(span, span == begin, omega, weights);
        std::fill_n(sums, spans.period, Pair{});
        spans.each_vector(span, [=](int64_t i, int64_t left, int64_t phase) __attribute__((always_inline)) {
          const Pair w = weights[phase], s = load_pair(s_data, half, i, left);
          const Pair content = load_pair(d_content, half, i, left), style = load_pair(d_style, half, i, left);
          const Pair swapped = load_pair(d_swapped, half, i, left);
          const Pair own = {content.a - style.a, content.b - style.b};
          const Vec across = w.b * swapped.a - w.a * swapped.b;
          store_pair(d_features, half, i, left, style.a + swapped.b, style.b + swapped.a);
          store_pair(d_s, half, i, left, w.a * own.a + across, w.b * own.b - across);
          sums[phase].a += own.a * s.a - swapped.b * (s.a - s.b);
          sums[phase].b += own.b * s.b + swapped.a * (s.a - s.b);
        });
        float* to = &partials[span * per_span * 2];
        if (!spans.channels_last) to[0] = sum_lanes(sums->a), to[1] = sum_lanes(sums->b);
        for (int64_t i = 0, c = 0; spans.channels_last && i < spans.period * kLanes; ++i) {
          to[2 * c] += sums[i / kLanes].a[i % kLanes], to[2 * c + 1] += sums[i / kLanes].b[i % kLanes];
          c = c + 1 == channels ? 0 : c + 1;
        }
      }
      end_streams();
    });
  });

  std::vector<double> totals(2 * channels);
  for (int64_t span = 0; span < spans.count; ++span) {
    double* to = &totals[spans.channels_last ? 0 : 2 * spans.channel(span)];
    for (int64_t i = 0; i < per_span * 2; ++i) to[i] += partials[span * per_span * 2 + i];
  }
  for (int64_t c = 0; c < channels; ++c) d_omega[c] = totals[2 * c], d_omega[channels + c] = totals[2 * c + 1];
}

}  // namespace

FDDS_OPERATORS(FDDS_LIBRARY, m) {
  m.def("split(Tensor features, Tensor s, Tensor omega, Tensor(a!) content, Tensor(b!) style, "
        "Tensor(c!) swapped) -> ()");
  m.def("split_backward(Tensor? d_content, Tensor? d_style, Tensor? d_swapped, Tensor s, Tensor omega, "
        "Tensor(a!) d_features, Tensor(b!) d_s, Tensor(c!) d_omega) -> ()");
}

FDDS_KERNELS(FDDS_LIBRARY, m) {
  m.impl("split", TORCH_BOX(&split));
  m.impl("split_backward", TORCH_BOX(&split_backward));
}

}  // namespace fdds
