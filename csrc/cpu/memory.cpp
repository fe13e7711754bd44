#include "memory.h"

#include <vector>

#ifdef __linux__
#include <sys/mman.h>
#endif

float* scratch(int64_t floats) {
  thread_local std::vector<Line> lines;
  const size_t needed = floats / 16 + 1;
  if (lines.size() < needed) lines.resize(needed);
  return reinterpret_cast<float*>(lines.data());
}

void prefer_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] int64_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHuge = 2 << 20;
  const uintptr_t begin = (uintptr_t(data) + kHuge - 1) / kHuge * kHuge,
                  end = (uintptr_t(data) + bytes) / kHuge * kHuge;
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}
