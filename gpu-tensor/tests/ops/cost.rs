//! Ops that promise to take little memory.

use gpu_tensor::{DType, Result, Tensor};

use crate::runner::cpu;

const LEN: usize = 1 << 16;

#[test]
fn norms_variances_and_logsumexp_store_nothing_large_but_their_gradient() -> Result<()> {
    let reductions: [fn(&Tensor) -> Result<Tensor>; 5] = [
        |x| x.norm(1, ..),
        |x| x.norm(2, ..),
        |x| x.norm(f64::INFINITY, ..),
        |x| x.var(.., 1),
        |x| x.logsumexp(..),
    ];
    for (number, reduction) in reductions.into_iter().enumerate() {
        let device = cpu().open()?;
        let x = Tensor::randn(&[LEN], DType::F32, &device)?.detach()?.with_grad()?;
        let copies = || device.memory().peak_live / (4 * LEN);
        let gradients = reduction(&x)?.backward()?;
        assert_eq!(copies(), 1, "reduction {number} stored something on the way");
        gradients.realize()?;
        assert_eq!(copies(), 2, "reduction {number} stored more than its gradient");
    }
    Ok(())
}

#[test]
fn topk_lets_the_rest_of_its_order_go() -> Result<()> {
    let device = cpu().open()?;
    let x = Tensor::randn(&[LEN], DType::F32, &device)?.detach()?.with_grad()?;
    let _kept = x.topk(5, 0)?;
    assert!(device.memory().live < 5 * LEN, "{}", device.memory());
    Ok(())
}
