// Names a step for profilers such as Nsight Systems, as an NVTX range. With none attached it costs two
// branches.
#pragma once

namespace tokenyard {

class Traced {
 public:
  explicit Traced(const char* name);
  ~Traced();
  Traced(const Traced&) = delete;
  Traced& operator=(const Traced&) = delete;
};

}  // namespace tokenyard
