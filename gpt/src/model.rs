//! GPT-2's architecture: pre-norm blocks, learned positions, and an output layer tied to the embedding.

use candle_core::{D, DType, Device, Result, Tensor, Var};
use candle_nn::{loss::cross_entropy, ops::softmax};
use rand::{Rng, rngs::StdRng};
use rand_distr::StandardNormal;

/// The sizes on offer. Tokens are bytes, so only the first 256 rows of an embedding are inputs.
#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub enum Size {
    /// 2 layers of width 64: 0.12M parameters
    Tiny,
    /// 6 layers of width 384: 10.8M parameters
    Small,
    /// GPT-2's 12 layers of width 768 and its 50,257-row embedding: 124M parameters
    Gpt2,
}

/// The dimensions of a [`Size`].
#[derive(Clone, Copy, Debug)]
pub struct Shape {
    layers: usize,
    heads: usize,
    width: usize,
    vocabulary: usize,
    /// The longest sequence.
    pub context: usize,
}

impl Size {
    pub fn shape(self) -> Shape {
        let (layers, heads, width, vocabulary, context) = match self {
            Size::Tiny => (2, 4, 64, 256, 64),
            Size::Small => (6, 6, 384, 256, 256),
            Size::Gpt2 => (12, 12, 768, 50_257, 1024),
        };
        Shape {
            layers,
            heads,
            width,
            vocabulary,
            context,
        }
    }

    pub fn learning_rate(self) -> f64 {
        match self {
            Size::Tiny => 2e-3,
            Size::Small => 1e-3,
            Size::Gpt2 => 3e-4,
        }
    }

    /// The most tokens in a micro-batch by default: candle keeps every activation for the backward pass.
    pub fn tokens_at_once(self) -> usize {
        match self {
            Size::Tiny => 65_536,
            Size::Small => 8192,
            Size::Gpt2 => 2048,
        }
    }
}

pub struct Gpt {
    /// Every parameter with its name, in the order of the forward pass.
    pub parameters: Vec<(String, Var)>,
    heads: usize,
    tokens: Tensor,
    positions: Tensor,
    blocks: Vec<Block>,
    norm: Affine,
    /// Minus infinity above the diagonal, which hides later tokens.
    mask: Tensor,
}

struct Block {
    attention_norm: Affine,
    query_key_value: Affine,
    attention_out: Affine,
    mlp_norm: Affine,
    mlp_in: Affine,
    mlp_out: Affine,
}

struct Affine {
    weight: Tensor,
    bias: Tensor,
}

impl Gpt {
    /// Draws the weights from `rng`. A rank that will be sent them passes `None`, and gets zeros.
    pub fn new(shape: Shape, rng: Option<StdRng>, device: &Device) -> Result<Gpt> {
        let Shape {
            layers,
            heads,
            width,
            vocabulary,
            context,
        } = shape;
        let mut make = Maker {
            rng,
            device,
            parameters: Vec::new(),
        };
        let tokens = make.matrix("wte.weight", vocabulary, width, 0.02)?;
        let positions = make.matrix("wpe.weight", context, width, 0.02)?;
        // Each block adds twice to the residual stream, whose variance should not grow with depth.
        let residual = 0.02 / (2.0 * layers as f32).sqrt();
        let mut blocks = Vec::new();
        for i in 0..layers {
            blocks.push(Block {
                attention_norm: make.norm(&format!("h.{i}.ln_1"), width)?,
                query_key_value: make.linear(
                    &format!("h.{i}.attn.c_attn"),
                    width,
                    3 * width,
                    0.02,
                )?,
                attention_out: make.linear(
                    &format!("h.{i}.attn.c_proj"),
                    width,
                    width,
                    residual,
                )?,
                mlp_norm: make.norm(&format!("h.{i}.ln_2"), width)?,
                mlp_in: make.linear(&format!("h.{i}.mlp.c_fc"), width, 4 * width, 0.02)?,
                mlp_out: make.linear(&format!("h.{i}.mlp.c_proj"), 4 * width, width, residual)?,
            });
        }
        let norm = make.norm("ln_f", width)?;
        let hide = |i: usize| {
            if i % context > i / context {
                f32::NEG_INFINITY
            } else {
                0.0
            }
        };
        let mask = Tensor::from_iter((0..context * context).map(hide), device)?
            .reshape((context, context))?;
        Ok(Gpt {
            parameters: make.parameters,
            heads,
            tokens,
            positions,
            blocks,
            norm,
            mask,
        })
    }

    /// The mean loss, in nats, of predicting each token of `windows` from those before it.
    pub fn loss(&self, windows: &Tensor) -> Result<Tensor> {
        let len = windows.dim(1)? - 1;
        let logits = self.logits(&windows.narrow(1, 0, len)?)?;
        cross_entropy(&logits, &windows.narrow(1, 1, len)?.flatten_all()?)
    }

    /// Maps (sequences, len) tokens to (sequences * len, vocabulary) scores.
    fn logits(&self, inputs: &Tensor) -> Result<Tensor> {
        let (sequences, len) = inputs.dims2()?;
        let mut x = self
            .tokens
            .index_select(&inputs.flatten_all()?, 0)?
            .reshape((sequences, len, ()))?
            .broadcast_add(&self.positions.narrow(0, 0, len)?)?
            .flatten_to(1)?;
        let mask = self.mask.narrow(0, 0, len)?.narrow(1, 0, len)?;
        for block in &self.blocks {
            let mixed = block
                .query_key_value
                .linear(&block.attention_norm.norm(&x)?)?;
            let attended = self.attend(&mixed, sequences, &mask)?;
            x = (&x + block.attention_out.linear(&attended)?)?;
            let hidden = block.mlp_in.linear(&block.mlp_norm.norm(&x)?)?.gelu()?;
            x = (&x + block.mlp_out.linear(&hidden)?)?;
        }
        self.norm.norm(&x)?.matmul(&self.tokens.t()?)
    }

    fn attend(&self, mixed: &Tensor, sequences: usize, mask: &Tensor) -> Result<Tensor> {
        let (rows, width) = (mixed.dim(0)?, mixed.dim(1)? / 3);
        let head = width / self.heads;
        let part = |index: usize| {
            let part = mixed.narrow(1, index * width, width)?;
            part.reshape((sequences, (), self.heads, head))?
                .transpose(1, 2)?
                .contiguous()
        };
        let scores = (part(0)?.matmul(&part(1)?.t()?)? / (head as f64).sqrt())?;
        let weights = softmax(&scores.broadcast_add(mask)?, D::Minus1)?;
        weights
            .matmul(&part(2)?)?
            .transpose(1, 2)?
            .reshape((rows, width))
    }
}

impl Affine {
    fn linear(&self, x: &Tensor) -> Result<Tensor> {
        x.matmul(&self.weight)?.broadcast_add(&self.bias)
    }

    fn norm(&self, x: &Tensor) -> Result<Tensor> {
        // candle's fused layer norm has no backward pass.
        candle_nn::ops::layer_norm_slow(x, &self.weight, &self.bias, 1e-5)
    }
}

struct Maker<'a> {
    rng: Option<StdRng>,
    device: &'a Device,
    parameters: Vec<(String, Var)>,
}

impl Maker<'_> {
    fn keep(&mut self, name: String, var: Var) -> Tensor {
        self.parameters.push((name, var.clone()));
        var.into_inner()
    }

    fn matrix(
        &mut self,
        name: &str,
        rows: usize,
        columns: usize,
        deviation: f32,
    ) -> Result<Tensor> {
        let var = match &mut self.rng {
            Some(rng) => {
                let values =
                    (0..rows * columns).map(|_| deviation * rng.sample::<f32, _>(StandardNormal));
                Var::from_vec(values.collect(), (rows, columns), self.device)?
            }
            None => Var::zeros((rows, columns), DType::F32, self.device)?,
        };
        Ok(self.keep(name.to_owned(), var))
    }

    fn linear(
        &mut self,
        name: &str,
        inputs: usize,
        outputs: usize,
        deviation: f32,
    ) -> Result<Affine> {
        let weight = self.matrix(&format!("{name}.weight"), inputs, outputs, deviation)?;
        self.with_bias(name, weight, outputs)
    }

    fn norm(&mut self, name: &str, width: usize) -> Result<Affine> {
        let weight = self.keep(
            format!("{name}.weight"),
            Var::ones(width, DType::F32, self.device)?,
        );
        self.with_bias(name, weight, width)
    }

    fn with_bias(&mut self, name: &str, weight: Tensor, width: usize) -> Result<Affine> {
        let bias = self.keep(
            format!("{name}.bias"),
            Var::zeros(width, DType::F32, self.device)?,
        );
        Ok(Affine { weight, bias })
    }
}

#[cfg(test)]
mod tests {
    use rand::SeedableRng;

    use super::*;

    #[test]
    fn the_largest_size_is_gpt2() -> Result<()> {
        let model = Gpt::new(Size::Gpt2.shape(), None, &Device::Cpu)?;
        let count: usize = model
            .parameters
            .iter()
            .map(|(_, var)| var.elem_count())
            .sum();
        assert_eq!((model.parameters.len(), count), (148, 124_439_808));
        Ok(())
    }

    #[test]
    fn a_token_changes_only_later_predictions() -> Result<()> {
        let model = Gpt::new(
            Size::Tiny.shape(),
            Some(StdRng::seed_from_u64(1)),
            &Device::Cpu,
        )?;
        let logits = |tokens: [u32; 4]| {
            model
                .logits(&Tensor::new(&[tokens], &Device::Cpu)?)?
                .to_vec2::<f32>()
        };
        let (a, b) = (logits([1, 2, 3, 4])?, logits([1, 2, 9, 4])?);
        let changed: Vec<_> = a.iter().zip(&b).map(|(a, b)| a != b).collect();
        assert_eq!(changed, [false, false, true, true]);
        Ok(())
    }

    #[test]
    fn every_parameter_gets_a_finite_gradient() -> Result<()> {
        let model = Gpt::new(
            Size::Tiny.shape(),
            Some(StdRng::seed_from_u64(1)),
            &Device::Cpu,
        )?;
        let gradients = model
            .loss(&Tensor::new(&[[1u32, 2, 3, 4]], &Device::Cpu)?)?
            .backward()?;
        for (name, var) in &model.parameters {
            let size = gradients
                .get(var)
                .expect(name)
                .abs()?
                .sum_all()?
                .to_scalar::<f32>()?;
            assert!(size > 0.0 && size.is_finite(), "{name}: {size}");
        }
        Ok(())
    }
}
