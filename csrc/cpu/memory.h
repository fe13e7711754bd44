#pragma once

#include <cstdint>

struct alignas(64) Line {
  float values[16];
};

// The calling thread's working memory, aligned to a cache line and valid until its next call.
float* scratch(int64_t floats);

// For fresh memory: in small pages, the faults on a large output cost more than most kernels that fill it.
void prefer_huge_pages(void* data, int64_t bytes);
