//! Each collective, once as an [`Op`] and once as a method of [`Communicator`].

use cudarc::driver::CudaStream;

use super::{Call, Form, Op, Operation};
use crate::{Communicator, Element, Reduction, Result, View, ViewMut};

macro_rules! collectives {
    ($($(#[$doc:meta])* fn $name:ident<$a:lifetime, $t:ident>($($arg:ident: $type:ty),*) $body:block)*) => {
        impl<'a> Op<'a> {$(
            $(#[$doc])*
            #[inline(always)]
            pub fn $name<$t: Element>($($arg: $type),*) -> Self $body
        )*}

        /// Each of these queues one operation on `stream` and returns; see [`run`](Self::run) for
        /// the errors.
        impl Communicator {$(
            $(#[$doc])*
            pub fn $name<$a, $t: Element>(&self, stream: &CudaStream, $($arg: $type),*) -> Result<()> {
                self.run(stream, Op::$name($($arg),*))
            }
        )*}
    };
}

collectives! {
    /// Gives every rank the reduction of all ranks' `input`. `output` is as long. Collective.
    #[doc(alias = "ncclAllReduce")]
    fn all_reduce<'a, T>(input: impl Into<View<'a, T>>, output: impl Into<ViewMut<'a, T>>, op: impl Into<Reduction<T>>) {
        apart(Operation::AllReduce, Some(input), Some(output)).reducing(op).root(0)
    }

    /// Replaces `data` with the reduction of all ranks' `data`. Collective.
    fn all_reduce_in_place<'a, T>(data: impl Into<ViewMut<'a, T>>, op: impl Into<Reduction<T>>) {
        in_place(Operation::AllReduce, data).reducing(op).root(0)
    }

    /// Gives every rank all ranks' `input`, in rank order. `output` holds one block a rank.
    /// Collective.
    #[doc(alias = "ncclAllGather")]
    fn all_gather<'a, T>(input: impl Into<View<'a, T>>, output: impl Into<ViewMut<'a, T>>) {
        apart(Operation::AllGather, Some(input), Some(output)).root(0)
    }

    /// `data` holds one block a rank, with this rank's filled in; this fills the others. Collective.
    fn all_gather_in_place<'a, T>(data: impl Into<ViewMut<'a, T>>) {
        in_place(Operation::AllGather, data).root(0)
    }

    /// Reduces all ranks' `input`, of one block a rank, and gives each rank its block. Collective.
    #[doc(alias = "ncclReduceScatter")]
    fn reduce_scatter<'a, T>(input: impl Into<View<'a, T>>, output: impl Into<ViewMut<'a, T>>, op: impl Into<Reduction<T>>) {
        apart(Operation::ReduceScatter, Some(input), Some(output)).reducing(op).root(0)
    }

    /// `data` holds one block a rank; this rank's is replaced with its reduction. Collective.
    fn reduce_scatter_in_place<'a, T>(data: impl Into<ViewMut<'a, T>>, op: impl Into<Reduction<T>>) {
        in_place(Operation::ReduceScatter, data).reducing(op).root(0)
    }

    /// Copies `root`'s `input` to every rank's `output`. Only the root needs an input. Collective.
    #[doc(alias = "ncclBroadcast")]
    fn broadcast<'a, T>(input: Option<impl Into<View<'a, T>>>, output: impl Into<ViewMut<'a, T>>, root: usize) {
        apart(Operation::Broadcast, input, Some(output)).root(root)
    }

    /// Replaces every rank's `data` with `root`'s. Collective.
    #[doc(alias = "ncclBcast")]
    fn broadcast_in_place<'a, T>(data: impl Into<ViewMut<'a, T>>, root: usize) {
        in_place(Operation::Broadcast, data).root(root)
    }

    /// Gives `root` the reduction of all ranks' `input`. Only the root needs an output. Collective.
    #[doc(alias = "ncclReduce")]
    fn reduce<'a, T>(input: impl Into<View<'a, T>>, output: Option<impl Into<ViewMut<'a, T>>>, op: impl Into<Reduction<T>>, root: usize) {
        apart(Operation::Reduce, Some(input), output).reducing(op).root(root)
    }

    /// Replaces `root`'s `data` with the reduction of all ranks' `data`. Collective.
    fn reduce_in_place<'a, T>(data: impl Into<ViewMut<'a, T>>, op: impl Into<Reduction<T>>, root: usize) {
        in_place(Operation::Reduce, data).reducing(op).root(root)
    }

    /// Gives `root` all ranks' `input`, in rank order. Only the root needs an output. Collective.
    #[doc(alias = "ncclGather")]
    fn gather<'a, T>(input: impl Into<View<'a, T>>, output: Option<impl Into<ViewMut<'a, T>>>, root: usize) {
        apart(Operation::Gather, Some(input), output).root(root)
    }

    /// `data` holds one block a rank; each rank's own block is copied to `root`'s. Collective.
    fn gather_in_place<'a, T>(data: impl Into<ViewMut<'a, T>>, root: usize) {
        in_place(Operation::Gather, data).root(root)
    }

    /// Gives each rank its block of `root`'s `input`. Only the root needs an input. Collective.
    #[doc(alias = "ncclScatter")]
    fn scatter<'a, T>(input: Option<impl Into<View<'a, T>>>, output: impl Into<ViewMut<'a, T>>, root: usize) {
        apart(Operation::Scatter, input, Some(output)).root(root)
    }

    /// `data` holds one block a rank; each rank's own block is copied from `root`'s. Collective.
    fn scatter_in_place<'a, T>(data: impl Into<ViewMut<'a, T>>, root: usize) {
        in_place(Operation::Scatter, data).root(root)
    }

    /// Sends block `j` of `input` to rank `j`, and receives rank `i`'s as block `i` of `output`.
    /// Collective.
    #[doc(alias = "ncclAlltoAll")]
    fn all_to_all<'a, T>(input: impl Into<View<'a, T>>, output: impl Into<ViewMut<'a, T>>) {
        apart(Operation::AllToAll, Some(input), Some(output)).root(0)
    }

    /// An all-to-all whose blocks differ in length: `send_counts[j]` elements go to rank `j` and
    /// `recv_counts[i]` come from rank `i`, packed in rank order. Collective.
    fn all_to_all_v<'a, T>(input: impl Into<View<'a, T>>, send_counts: &[usize], output: impl Into<ViewMut<'a, T>>, recv_counts: &[usize]) {
        Self::variable(input.into(), send_counts, output.into(), recv_counts).unwrap_or_else(Self::refused)
    }

    /// Sends `input` to `peer`. Paired with a receive of the same type and length; the stream waits
    /// for it. Two ranks that send to each other must group each send with their receive.
    #[doc(alias = "ncclSend")]
    fn send<'a, T>(input: impl Into<View<'a, T>>, peer: usize) {
        apart(Operation::Send, Some(input), None::<ViewMut<T>>).root(peer)
    }

    /// Receives `output` from `peer`. Paired with a send of the same type and length.
    #[doc(alias = "ncclRecv")]
    fn recv<'a, T>(output: impl Into<ViewMut<'a, T>>, peer: usize) {
        apart(Operation::Recv, None::<View<T>>, Some(output)).root(peer)
    }
}

#[inline(always)]
fn apart<'a, T: Element>(
    operation: Operation,
    input: Option<impl Into<View<'a, T>>>,
    output: Option<impl Into<ViewMut<'a, T>>>,
) -> Call<'a> {
    Call {
        input: input.map(|input| input.into().region),
        output: output.map(|output| output.into().region),
        ..Call::new(operation, T::TYPE, Form::Apart)
    }
}

#[inline(always)]
fn in_place<'a, T: Element>(operation: Operation, data: impl Into<ViewMut<'a, T>>) -> Call<'a> {
    Call {
        output: Some(data.into().region),
        ..Call::new(operation, T::TYPE, Form::InPlace)
    }
}

impl<'a> Call<'a> {
    #[inline(always)]
    fn reducing<T>(self, op: impl Into<Reduction<T>>) -> Self {
        Self {
            reducer: op.into().reducer,
            ..self
        }
    }

    #[inline(always)]
    fn root(self, peer: usize) -> Op<'a> {
        Op::one(Self { peer, ..self })
    }
}
