//! Misuse that must not compile. Each case differs from this one, which does, in its last lines.
//!
//! ```no_run
//! # use gpu_device_manager::*;
//! fn case(s: &Stream, mut a: DeviceBuffer<f32>, b: DeviceBuffer<f32>, mut p: PinnedBuffer<f32>) -> Result<()> {
//!     kernel::sgemm(s, 1.0, b.matrix(1, 1)?, b.matrix(1, 1)?, 0.0, a.matrix_mut(1, 1)?)?;
//!     s.copy(&mut a.slice_mut(..)?, &p)?;
//!     p.write()?[0] = 1.0;
//!     s.copy(&mut p, &b)
//! }
//! ```

macro_rules! cases {
    ($($name:ident $code:literal $body:literal)*) => {$(
        #[doc = concat!(
            "```compile_fail,", $code, "\nuse gpu_device_manager::*;\n",
            "fn case(s: &Stream, mut a: DeviceBuffer<f32>, mut b: DeviceBuffer<f32>, mut p: PinnedBuffer<f32>)",
            " -> Result<()> {\n", $body, "\nOk(())\n}\n```"
        )]
        mod $name {}
    )*};
}

cases! {
    the_result_is_an_input "E0502"
        "kernel::sgemm(s, 1.0, a.matrix(1, 1)?, b.matrix(1, 1)?, 0.0, a.matrix_mut(1, 1)?)?;"
    a_copy_overlaps_itself "E0502"
        "s.copy(&mut a.slice_mut(..1)?, &a.slice(1..)?)?;"
    a_view_outlives_its_buffer "E0505"
        "let view = a.slice(..)?; drop(a); s.copy(&mut b, &view)?;"
    a_view_that_was_passed_on_outlives_its_buffer "E0505"
        "let work = s.enqueue().read_view(a.slice(..)?); drop(a); drop(work);"
    a_launch_outlives_its_buffer "E0505"
        "let k: kernel::Kernel = (|| todo!())(); let mut l = s.launch(&k, kernel::Grid::linear(1)); l.read(&a); drop(a); l.value(0);"
    a_shared_view_is_written "E0596"
        "s.fill(&mut a.slice(..)?, 0.0)?;"
    slices_are_swapped_between_owners "E0277"
        "std::mem::swap(&mut *a, &mut *b);"
    a_copy_starts_under_a_guard "E0502"
        "let guard = p.read()?; s.copy(&mut p, &a)?; drop(guard);"
    pinned_values_outlive_their_guard "E0505"
        "let guard = p.read()?; let values = &*guard; drop(guard); println!(\"{values:?}\");"
    a_download_is_read_before_it_arrives "E0608"
        "s.download(&a)?[0];"
    elements_are_not_plain_data "E0277"
        "s.alloc::<bool>(1)?;"
    a_callback_borrows "E0373"
        "s.callback(|| _ = a.len())?;"
    a_lease_leaves_its_thread "E0277"
        "let lease = s.handle(stream::Library::Cublas)?; std::thread::spawn(move || drop(lease));"
    raw_pointers_are_taken_without_unsafe "E0133"
        "s.enqueue().read(&a).run(|_| ())?;"
}
