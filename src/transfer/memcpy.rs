//! The host's half of a staged copy.

/// Copies with stores that bypass the cache. An ordinary store first reads its line from memory, which
/// costs a third of the traffic of a copy that no cache can hold.
pub(super) fn streaming(dst: &mut [u8], src: &[u8]) {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx") {
        // SAFETY: the processor has AVX.
        return unsafe { streaming_avx(dst, src) };
    }
    dst.copy_from_slice(src);
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx")]
fn streaming_avx(dst: &mut [u8], src: &[u8]) {
    use std::arch::x86_64::{
        _MM_HINT_T0, _MM_HINT_T1, _mm_prefetch, _mm_sfence, _mm256_loadu_si256, _mm256_stream_si256,
    };

    const LINE: usize = 64;
    const PAGE: usize = 4096;
    lazy_static::lazy_static! { static ref WAYS: usize = super::knob("K_WAYS", 4); static ref PF: usize = super::knob("K_PF", 256); }
    let (ways, pf) = (*WAYS, *PF);

    assert_eq!(dst.len(), src.len());
    let head = dst.as_ptr().align_offset(LINE).min(dst.len());
    let end = head + (dst.len() - head) / (ways * PAGE) * (ways * PAGE);
    dst[..head].copy_from_slice(&src[..head]);
    dst[end..].copy_from_slice(&src[end..]);
    // Several pages at once, as the hardware prefetches each page as a stream of its own.
    for group in (head..end).step_by(ways * PAGE) {
        for line in (group..group + PAGE).step_by(LINE) {
            for at in (line..).step_by(PAGE).take(ways) {
                // SAFETY: `at..at + LINE` is within both slices, and aligned in `dst`.
                unsafe {
                    let (from, to) = (src.as_ptr().add(at), dst.as_mut_ptr().add(at));
                    if pf >= PAGE {
                        _mm_prefetch::<_MM_HINT_T1>(from.wrapping_add(pf).cast());
                    } else if pf > 0 {
                        _mm_prefetch::<_MM_HINT_T0>(from.wrapping_add(pf).cast());
                    }
                    let halves =
                        [_mm256_loadu_si256(from.cast()), _mm256_loadu_si256(from.add(32).cast())];
                    _mm256_stream_si256(to.cast(), halves[0]);
                    _mm256_stream_si256(to.add(32).cast(), halves[1]);
                }
            }
        }
    }
    // Such stores are not ordered with the ones that will announce them.
    _mm_sfence();
}

#[cfg(test)]
mod tests {
    #[test]
    fn copies_every_length_and_alignment_and_nothing_else() {
        let mut random = fastrand::Rng::with_seed(2);
        let source: Vec<u8> = (0..70_000).map(|_| random.u8(1..)).collect();
        for _ in 0..200 {
            let (from, to, len) = (
                random.usize(..100),
                random.usize(..100),
                random.usize(..69_000) >> random.u32(..8),
            );
            let (mut actual, mut expected) = (vec![0; 70_000], vec![0; 70_000]);
            super::streaming(&mut actual[to..to + len], &source[from..from + len]);
            expected[to..to + len].copy_from_slice(&source[from..from + len]);
            assert!(actual == expected, "{len} bytes from {from} to {to}");
        }
    }
}
