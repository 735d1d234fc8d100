// Quantizes a page of 64 tokens to 4 bits, and decodes it again.
#include <spanstep/lut.h>

#include <cmath>
#include <cstdio>
#include <vector>

int main() {
  constexpr std::int64_t kTokens = 64;
  constexpr std::int64_t kDim = 128;
  std::vector<float> values(kTokens * kDim);
  for (std::size_t i = 0; i < values.size(); ++i) values[i] = std::sin(static_cast<float>(i));
  const spanstep::View page = spanstep::matrix(values.data(), kTokens, kDim);

  spanstep::Lut lut({.bits = 4, .group_size = 32});
  const spanstep::LutLayout layout = lut.layout(page);
  std::vector<std::uint8_t> codes(layout.code_count());
  std::vector<float> codebooks(layout.level_count());
  lut.quantize(page, codes, codebooks);

  std::vector<float> decoded(values.size());
  lut.dequantize(codes, codebooks, spanstep::matrix(decoded.data(), kTokens, kDim));

  float worst = 0;
  for (std::size_t i = 0; i < values.size(); ++i)
    worst = std::fmax(worst, std::abs(values[i] - decoded[i]));
  std::printf("largest error %g\n", worst);
  return worst < 0.12F ? 0 : 1;
}
