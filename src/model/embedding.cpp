#include "model/embedding.hpp"

#include "cpu/gemm/block.hpp"
#include "cpu/quantize/decoder.hpp"
#include "ops/checks/views.hpp"

namespace slantile::model {

using cpu::padded_stride;

Embedding::Embedding(const cpu::Isa& isa, const Model& model, cpu::Carver& memory)
    : isa_(isa),
      weights_(model.constants),
      m_(weights_.quantized_embedding ? weights_.quantized_embedding->p1.rows : 0),
      n_(weights_.quantized_embedding ? weights_.quantized_embedding->p2.rows : 0),
      p1_(memory.take<float>(m_ * padded_stride(m_))),
      p2_(memory.take<float>(n_ * padded_stride(n_))),
      folded_(memory.take<float>(m_ * n_)),
      half_(memory.take<float>(m_ * padded_stride(n_))) {}

void Embedding::pack_factors() const {
  if (!weights_.quantized_embedding) return;
  const cpu::BlockGemm gemm(isa_, DType::f32);
  gemm.pack_a(weights_.quantized_embedding->p1.transposed(), p1_, padded_stride(m_));
  gemm.pack_b(weights_.quantized_embedding->p2.transposed(), p2_, padded_stride(n_));
}

void Embedding::undo_transform(const QuantizedEmbedding& embedding, const Matrix& row) const {
  const cpu::BlockGemm gemm(isa_, DType::f32);
  const int64_t stride = padded_stride(n_);
  gemm.multiply(cpu::StridedArgs{folded_, n_, p2_, stride, half_, stride, m_, n_, n_, true});
  gemm.multiply(cpu::StridedArgs{p1_, padded_stride(m_), half_, stride,
                                 reinterpret_cast<float*>(row.data), n_, m_, n_, m_, false});
  const ConstMatrix scale = ops::as_row(embedding.scale);
  isa_.rowwise->activate(Activation::none, row, &scale, row);
}

void Embedding::look_up(int64_t token, const Matrix& row) const {
  if (const auto& embedding = weights_.quantized_embedding) {
    cpu::dequantize_row(embedding->table, token, Vector::contiguous(folded_, DType::f32, m_ * n_));
    undo_transform(*embedding, row);
  } else {
    isa_.rowwise->activate(Activation::none, weights_.embedding.block(token, 0, 1, row.cols),
                           nullptr, row);
  }
  isa_.kernels->epilogue({.acc = row.data, .out = row, .alpha = weights_.embedding_multiplier});
}

}  // namespace slantile::model
