"""The LLVM IR that runs a generated loop on the active members of a batch, a vector at a time."""

from ssgp_bayes.simd.codegen import LoopGraph

_COPY_SOURCE = """
define void @copy(ptr %to, i64 %to_start, i64 %to_step,
                  ptr %from, i64 %from_start, i64 %from_step, i64 %count) {
  br label %test
test:
  %index = phi i64 [0, %0], [%next_index, %body]
  %to_index = phi i64 [%to_start, %0], [%next_to_index, %body]
  %from_index = phi i64 [%from_start, %0], [%next_from_index, %body]
  %is_done = icmp eq i64 %index, %count
  br i1 %is_done, label %exit, label %body
body:
  %source = getelementptr double, ptr %from, i64 %from_index
  %target = getelementptr double, ptr %to, i64 %to_index
  %value = load double, ptr %source
  store double %value, ptr %target
  %next_index = add i64 %index, 1
  %next_to_index = add i64 %to_index, %to_step
  %next_from_index = add i64 %from_index, %from_step
  br label %test
exit:
  ret void
}
"""


def generate_driver_source(loop: LoopGraph, width: int) -> str:
    """Return ``run_batch``, which calls the functions of ``codegen.generate_loop_source``.

    Its first arguments are the batch size and the row count. Those from ``%is_active`` to
    ``%carry`` are inputs, with any batch axis first. ``%result`` is the final carry, and the rest
    are scratch space. A lane that no member fills computes on stale values, and is never read.
    """
    parameter_size, carry_size = len(loop.lane_parameters), len(loop.carry)

    def gather(name: str, size: int | str) -> str:
        return f"""
  %{name}_start = mul i64 %member, {size}
  call void @copy(ptr %lane_{name}, i64 %lane, i64 {width},
                  ptr %{name}, i64 %{name}_start, i64 1, i64 {size})"""

    return f"""{_COPY_SOURCE}
define void @run_batch(i64 %batch_size, i64 %row_count,
    ptr %is_active, ptr %shared_rows, ptr %shared, ptr %parameters, ptr %rows, ptr %carry,
    ptr %result, ptr %table, ptr %lane_parameters, ptr %lane_rows, ptr %lane_carry, ptr %swap) {{
  %members = alloca i64, i64 {width}
  %row_size = mul i64 %row_count, {len(loop.lane_row)}
  %is_swapped = trunc i64 %row_count to i1
  %final_carry = select i1 %is_swapped, ptr %swap, ptr %lane_carry
  %result_size = mul i64 %batch_size, {carry_size}
  call void @copy(ptr %result, i64 0, i64 1, ptr %carry, i64 0, i64 1, i64 %result_size)
  br label %next_member
next_member:
  %member = phi i64 [0, %0], [%successor, %latch]
  %lane = phi i64 [0, %0], [%next_lane, %latch]
  %has_table = phi i1 [false, %0], [%next_has_table, %latch]
  %flag = getelementptr i8, ptr %is_active, i64 %member
  %is_member_active = load i1, ptr %flag
  br i1 %is_member_active, label %gather, label %test
gather:
  %slot = getelementptr i64, ptr %members, i64 %lane
  store i64 %member, ptr %slot
  {gather("parameters", parameter_size)}
  {gather("rows", "%row_size")}
  {gather("carry", carry_size)}
  br label %test
test:
  %increment = zext i1 %is_member_active to i64
  %lane_count = add i64 %lane, %increment
  %successor = add i64 %member, 1
  %is_last = icmp eq i64 %successor, %batch_size
  %min_lane_count = select i1 %is_last, i64 1, i64 {width}
  %is_ready = icmp uge i64 %lane_count, %min_lane_count
  br i1 %is_ready, label %prepare, label %latch
prepare:
  br i1 %has_table, label %run_vector, label %fill_table
fill_table:
  call void @tabulate(i64 %row_count, ptr %shared, ptr %shared_rows, ptr %table)
  br label %run_vector
run_vector:
  call void @run(i64 %row_count, i64 0, ptr %shared, ptr %table,
                 ptr %lane_parameters, ptr %lane_rows, ptr %lane_carry, ptr %swap, ptr null)
  br label %scatter
scatter:
  %read_lane = phi i64 [0, %run_vector], [%next_read_lane, %scatter]
  %read_slot = getelementptr i64, ptr %members, i64 %read_lane
  %owner = load i64, ptr %read_slot
  %result_start = mul i64 %owner, {carry_size}
  call void @copy(ptr %result, i64 %result_start, i64 1,
                  ptr %final_carry, i64 %read_lane, i64 {width}, i64 {carry_size})
  %next_read_lane = add i64 %read_lane, 1
  %is_scattered = icmp eq i64 %next_read_lane, %lane_count
  br i1 %is_scattered, label %latch, label %scatter
latch:
  %next_lane = phi i64 [%lane_count, %test], [0, %scatter]
  %next_has_table = phi i1 [%has_table, %test], [true, %scatter]
  br i1 %is_last, label %exit, label %next_member
exit:
  ret void
}}
"""
