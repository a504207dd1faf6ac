"""Write the files in this folder. It was run once, with release 0.1.0 (95e5adb)."""

import os
from pathlib import Path

import nibabel as nib
import numpy as np
from dipy.core.gradients import gradient_table

import dipy_nlc as nlc
from dipy_nlc.simulation import abdomen, fibres
from dipy_nlc.workflows import cli

os.chdir(Path(__file__).parent)
for seed, name in enumerate("ab"):
    scan = abdomen(shape=(30, 30, 2), snr=25, n_coils=2, peak=2, averages=4, seed=seed)
    Path("scans", name).mkdir(parents=True)
    for stem, values in (("dwi", scan.data.astype(np.int16)), ("labels", scan.labels)):
        nib.save(nib.Nifti1Image(values, np.eye(4)), f"scans/{name}/{stem}.nii.gz")
np.savetxt("scans/dwi.bval", scan.bvals[None], fmt="%g")
cli.noise(["scans/a/dwi.nii.gz", "scans/dwi.bval", "--out_dir", "noise"])
study = (
    "scans/*/dwi.nii.gz scans/dwi.bval --labels scans/*/labels.nii.gz --out_dir study"
)
cli.fit([*study.split(), "--save_metrics", "D", "--skip_report"])

ring = fibres(shape=(16, 16, 1))
trace = nlc.trace_gradient_table(scan.bvals)
directions = gradient_table(ring.bvals, bvecs=ring.bvecs)
outputs = {}
for name, kind, gtab, data in (
    ("ivim", nlc.NLCIVIMModel, trace, scan.data[scan.labels > 0]),
    ("adc", nlc.NLCADCModel, trace, scan.data[scan.labels > 0]),
    ("dti", nlc.NLCTensorModel, directions, ring.data[ring.labels > 0]),
):
    method = "variational" if name == "ivim" else "autoencoder"
    model = kind(gtab, 50, 2, fit_method=method, refine=False).train(data)
    model.save_network(f"{name}.safetensors")
    outputs[f"{name}_data"] = data[::20]
    outputs[f"{name}_signal"] = model.fit(data[::20]).predict()
np.savez_compressed("raw_outputs.npz", bvecs=ring.bvecs, bvals=ring.bvals, **outputs)
