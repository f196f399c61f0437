package main

import (
	"cmp"
	"fmt"
	"math"
	"path/filepath"
	"slices"
)

// A config is config.json, and generation_config.json if there is one.
type config struct {
	Type       string  `json:"model_type"`
	Vocabulary int     `json:"vocab_size"`
	Hidden     int     `json:"hidden_size"`
	Inner      int     `json:"intermediate_size"`
	Layers     int     `json:"num_hidden_layers"`
	Heads      int     `json:"num_attention_heads"`
	KeyHeads   int     `json:"num_key_value_heads"`
	HeadSize   int     `json:"head_dim"`
	Positions  int     `json:"max_position_embeddings"`
	Window     *int    `json:"sliding_window"`
	Epsilon    float32 `json:"rms_norm_eps"`
	Tied       bool    `json:"tie_word_embeddings"`
	Activation string  `json:"hidden_act"`

	ropeSettings
	decoding
}

// The harmless settings of config.json, a line for each reason. They are about the file's origin,
// training, other tasks, or how to compute the same result; transformers does not read them for
// this architecture; or they are switched off.
const harmlessInConfig = harmlessInDecoding + `
	architectures name_or_path is_llama_config transformers.js_config unsloth_*
	initializer_range *_dropout gradient_checkpointing
	id2label label2id num_labels problem_type finetuning_task task_specific_params prefix return_dict
	dtype torch_dtype use_bfloat16 pretraining_tp attn_implementation chunk_size_feed_forward torchscript tf_legacy_loss
	is_decoder tie_encoder_decoder max_sequence_length rope_interleaved=false
	attention_bias=false mlp_bias=false is_causal=true is_encoder_decoder=false add_cross_attention=false pruned_heads={} partial_rotary_factor=1`

// The kernels index with an int.
const maxWidth, maxVocabulary, maxIndex = 1 << 17, 1 << 24, math.MaxInt32

func readConfig(dir string) (config, error) {
	path, c := filepath.Join(dir, "config.json"), config{Positions: 2048, Epsilon: 1e-6, Activation: "silu"}
	c.Theta = 10000
	err := readSettings(path, &c, harmlessInConfig)
	if c.Type != "" && c.Type != "llama" || c.Type == "" && err == nil { // which explains any setting that was refused
		return c, fmt.Errorf("%w: %s: model_type: its architecture is %q, and only \"llama\" is known", errModel, path, c.Type)
	} else if err != nil {
		return c, err
	}
	c.KeyHeads, c.HeadSize = cmp.Or(c.KeyHeads, c.Heads), cmp.Or(c.HeadSize, c.Hidden/max(c.Heads, 1))
	if err := cmp.Or(c.check(), c.chooseRope(c.Positions)); err != nil {
		return c, fmt.Errorf("%w: %s: %w", errModel, path, err)
	}
	c.decoding, err = readDecoding(dir, c.decoding)
	return c, err
}

func (c config) check() error {
	for _, size := range []struct {
		name    string
		n, most int
	}{
		{"vocab_size", c.Vocabulary, maxVocabulary}, {"hidden_size", c.Hidden, maxWidth}, {"intermediate_size", c.Inner, maxWidth},
		{"num_hidden_layers", c.Layers, maxWidth}, {"num_attention_heads", c.Heads, maxWidth}, {"num_key_value_heads", c.KeyHeads, maxWidth},
		{"head_dim", c.HeadSize, maxWidth / max(c.Heads, 1)},
	} {
		if size.n < 1 || size.n > size.most {
			return fmt.Errorf("a size is missing, or is past %d: %s", size.most, size.name)
		}
	}
	switch {
	case c.Activation != "silu" && c.Activation != "swish": // two names of one function
		return fmt.Errorf("hidden_act is %q, and only \"silu\" is known", c.Activation)
	case c.Heads%c.KeyHeads != 0 || c.HeadSize%2 != 0:
		return fmt.Errorf("%d heads of size %d cannot share %d key heads in pairs of elements", c.Heads, c.HeadSize, c.KeyHeads)
	case c.Window != nil && *c.Window < 2:
		return fmt.Errorf("sliding_window is %d, and must be at least 2, or null", *c.Window)
	}
	return nil
}

// admits checks that the model can add n tokens to prompt.
func (c config) admits(prompt []int, n int) error {
	if most := min(c.Positions, maxIndex/(2*c.Heads*c.HeadSize)); n > most-len(prompt) {
		return fmt.Errorf("%w: %d tokens of prompt and %d more are past its %d positions", errModel, len(prompt), n, most)
	}
	if len(prompt) == 0 || slices.Min(prompt) < 0 || slices.Max(prompt) >= c.Vocabulary {
		return fmt.Errorf("%w: the prompt has no token, or one that is not among its %d", errModel, c.Vocabulary)
	}
	return nil
}

// firstSeen returns the first position that a generated token attends to.
//
// For this architecture, transformers has no sliding mask, and only trims its cache to the window.
// So the prompt's tokens see all before them, and with no cache every token does.
func (c config) firstSeen(position int) int {
	if c.Window == nil || !unlessFalse(c.UseCache) {
		return 0
	}
	return max(0, position+1-*c.Window)
}
