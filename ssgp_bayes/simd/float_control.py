"""LLVM IR that sets the calling thread to flush subnormal numbers to zero, and restores it.

XLA computes in that mode, so a loop that Python calls directly must set it to give equal results.
"""

# 32832 sets the flush-to-zero and denormals-are-zero bits of MXCSR.
_X86_SOURCE = """
define i64 @flush_subnormals() {
  %slot = alloca i32
  call void @llvm.x86.sse.stmxcsr(ptr %slot)
  %control = load i32, ptr %slot
  %previous = zext i32 %control to i64
  %flushing = or i64 %previous, 32832
  call void @restore_control(i64 %flushing)
  ret i64 %previous
}
define void @restore_control(i64 %control) {
  %slot = alloca i32
  %bits = trunc i64 %control to i32
  store i32 %bits, ptr %slot
  call void @llvm.x86.sse.ldmxcsr(ptr %slot)
  ret void
}
"""
# 16777216 is the flush-to-zero bit of FPCR.
_ARM_SOURCE = """
define i64 @flush_subnormals() {
  %previous = call i64 @llvm.aarch64.get.fpcr()
  %flushing = or i64 %previous, 16777216
  call void @restore_control(i64 %flushing)
  ret i64 %previous
}
define void @restore_control(i64 %control) {
  call void @llvm.aarch64.set.fpcr(i64 %control)
  ret void
}
"""
_UNCHANGED_SOURCE = """
define i64 @flush_subnormals() { ret i64 0 }
define void @restore_control(i64 %control) { ret void }
"""
_SOURCES = {
    "x86_64": _X86_SOURCE,
    "amd64": _X86_SOURCE,
    "aarch64": _ARM_SOURCE,
    "arm64": _ARM_SOURCE,
}


def get_control_source(machine: str) -> str:
    """Return ``flush_subnormals()``, whose result ``restore_control`` takes, for ``machine``."""
    return _SOURCES.get(machine.lower(), _UNCHANGED_SOURCE)
