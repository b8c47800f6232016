/* The decoder in the C ABI. slantile/decoder.hpp describes each field and function. */
#ifndef SLANTILE_DECODER_H
#define SLANTILE_DECODER_H

#include "slantile/slantile.h"

#pragma GCC visibility push(default)
#ifdef __cplusplus
extern "C" {
#endif

/* One of `weights` and `quantized` has `count` matrices [outputs, inputs]: one, or one for each
 * expert. Only a quantised layer has the arguments of slantile_flat_quant. */
typedef struct {
  int64_t count;
  const slantile_matrix* weights;
  const slantile_packed_quantized* quantized;
  const slantile_vector* bias;
  slantile_matrix p1;
  const slantile_matrix* p2;
  int format;
  float clip_ratio; /* 0: 1 */
  float dst_max;
} slantile_linear_layer;

typedef struct {
  slantile_matrix weight;
  int64_t chosen;
  int softmax_first;
  int renormalises;
} slantile_router;

/* The unused entries at the end of `qkv` and `gate_up` have a count of 0. */
typedef struct {
  slantile_vector attention_norm;
  slantile_linear_layer qkv[3];
  const slantile_vector* q_norm;
  const slantile_vector* k_norm;
  int64_t window; /* 0: none */
  slantile_linear_layer out;
  slantile_vector mlp_norm;
  slantile_linear_layer gate_up[2];
  slantile_linear_layer down;
  const slantile_router* router;
} slantile_decoder_block;

typedef struct {
  slantile_packed_quantized table;
  slantile_matrix p1;
  slantile_matrix p2;
  slantile_vector scale;
} slantile_quantized_embedding;

typedef struct {
  slantile_matrix embedding;
  const slantile_quantized_embedding* quantized_embedding;
  const slantile_decoder_block* blocks;
  int64_t block_count;
  slantile_vector final_norm;
  slantile_linear_layer head;

  int64_t heads;
  int64_t kv_heads;
  int64_t head_size;
  int64_t context;
  slantile_rope_parameters rope;
  int activation;
  float eps;
  /* For these four, 0 gives the default. */
  float attention_scale;
  float embedding_multiplier;
  float residual_multiplier;
  float logits_divisor;
} slantile_decoder_weights;

typedef struct slantile_decoder slantile_decoder;
typedef struct slantile_cache slantile_cache;

/* The values of the weights must outlive the decoder. The structs that describe them need not.
 * `group` may be NULL, and `timeout` 0 for the default. */
slantile_status slantile_decoder_create(const slantile_decoder_weights* weights, int dtype,
                                        slantile_group* group, double timeout,
                                        slantile_decoder** decoder);
void slantile_decoder_destroy(slantile_decoder* decoder);

slantile_status slantile_cache_create(const slantile_decoder* decoder, slantile_cache** cache);
slantile_status slantile_cache_copy(const slantile_cache* cache, slantile_cache** copy);
slantile_status slantile_cache_size(const slantile_cache* cache, int64_t* size);
slantile_status slantile_cache_truncate(slantile_cache* cache, int64_t size);
void slantile_cache_destroy(slantile_cache* cache);

typedef struct {
  slantile_cache* cache;
  const int64_t* tokens;
  int64_t count;
  int64_t logit_rows;
} slantile_request;

/* Returns 0 to go on. Anything else stops the call, which then leaves every cache as it was. */
typedef int slantile_poll(void* context);

/* `poll` may be NULL. */
slantile_status slantile_decoder_forward(const slantile_decoder* decoder,
                                         const slantile_request* requests, int64_t count,
                                         slantile_matrix logits, slantile_poll* poll,
                                         void* context);

/* All zeros takes the most likely token. */
typedef struct {
  double temperature;
  int64_t top_k;
  double top_p; /* 0: 1 */
  uint64_t seed;
} slantile_sample_options;

slantile_status slantile_sample(slantile_vector logits, int64_t position,
                                slantile_sample_options options, int64_t* token);

#ifdef __cplusplus
}
#endif
#pragma GCC visibility pop

#endif
