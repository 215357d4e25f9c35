//! The CPU reference of the kernels that write and check test data. Needs no GPU.

use std::hint::black_box;

use criterion::{Criterion, Throughput, criterion_group, criterion_main};
use nccl_bench::data::{Element, Operator, Reduction, reference};

fn cpu_reference(criterion: &mut Criterion) {
    let reduction = Reduction::new(Element::Float, Operator::Sum, 2, 1);
    let mut data = vec![0; 16 << 20];
    let mut group = criterion.benchmark_group("test-data");
    group
        .throughput(Throughput::BytesDecimal(data.len() as u64))
        .sample_size(20);
    group.bench_function("fill", |bencher| {
        bencher.iter(|| reference::fill(black_box(&mut data), &reduction.input(0), 0))
    });
    reference::fill(&mut data, &reduction.result(), 0);
    group.bench_function("check", |bencher| {
        bencher.iter(|| {
            assert_eq!(
                reference::check(black_box(&data), &reduction.result(), 0),
                None
            )
        });
    });
}

criterion_group!(benches, cpu_reference);
criterion_main!(benches);
