package main

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"math"
	"path/filepath"
	"slices"
)

// decoding is the settings that say which token to choose, and when to stop.
type decoding struct {
	EOS           tokens   `json:"eos_token_id"`
	MinLength     int      `json:"min_length"`
	MinNew        *int     `json:"min_new_tokens"`
	Penalty       *float32 `json:"repetition_penalty"`
	NoRepeat      int      `json:"no_repeat_ngram_size"`
	BadWords      [][]int  `json:"bad_words_ids"`
	Suppress      []int    `json:"suppress_tokens"`
	SuppressFirst []int    `json:"begin_suppress_tokens"`
	UseCache      *bool    `json:"use_cache"`
}

// The harmless settings of decoding, a line for each reason. They are about the file's origin,
// sampling, beams, drafts, batches, or what else to return; -tokens replaces them; or they are
// switched off.
const harmlessInDecoding = `
	_* transformers_version
	do_sample temperature top_* min_p typical_p *_cutoff
	length_penalty early_stopping diversity_penalty
	num_assistant_tokens* assistant_confidence_threshold *_lookbehind
	bos_token_id pad_token_id sep_token_id decoder_start_token_id num_return_sequences
	output_* return_dict_in_generate renormalize_logits remove_invalid_values
	max_length max_new_tokens
	num_beams=1 num_beam_groups=1 penalty_alpha=0 guidance_scale=1 encoder_repetition_penalty=1 encoder_no_repeat_ngram_size=0
	token_healing=false is_assistant=false cache_implementation="dynamic" cache_implementation="hybrid" disable_compile`

// tokens is written as one number or as a list.
type tokens []int

func (t *tokens) UnmarshalJSON(text []byte) error {
	if !bytes.HasPrefix(text, []byte("[")) && string(text) != "null" {
		text = slices.Concat([]byte("["), text, []byte("]"))
	}
	return json.Unmarshal(text, (*[]int)(t))
}

// readDecoding reads generation_config.json. As in transformers, the settings of config.json
// count only if that file is missing, and do not fill its gaps.
func readDecoding(dir string, inConfig decoding) (d decoding, err error) {
	path := filepath.Join(dir, "generation_config.json")
	if err = readSettings(path, &d, harmlessInDecoding); errors.Is(err, fs.ErrNotExist) {
		path, d, err = filepath.Join(dir, "config.json"), inConfig, nil
	}
	if err == nil && d.Penalty != nil && *d.Penalty <= 0 {
		err = fmt.Errorf("%w: %s: repetition_penalty is %v, and must be positive", errModel, path, *d.Penalty)
	}
	return d, err
}

// choose returns the token to follow text, whose first tokens are the prompt.
func (d decoding) choose(logits []float32, text []int, prompt int) (int, error) {
	logits = slices.Clone(logits) // the caller's lease only allows reading
	if d.Penalty != nil {
		for _, token := range slices.Compact(slices.Sorted(slices.Values(text))) {
			if logits[token] < 0 {
				logits[token] *= *d.Penalty
			} else {
				logits[token] /= *d.Penalty
			}
		}
	}
	for _, token := range d.banned(text, prompt) {
		if 0 <= token && token < len(logits) {
			logits[token] = float32(math.Inf(-1))
		}
	}
	best := slices.Index(logits, slices.Max(logits))
	if best < 0 {
		return 0, fmt.Errorf("%w: its result is not a number", errModel)
	}
	return best, nil
}

// banned returns the tokens that may not follow text.
func (d decoding) banned(text []int, prompt int) []int {
	all := slices.Clone(d.Suppress)
	if len(text) == prompt {
		all = append(all, d.SuppressFirst...)
	}
	if d.MinNew != nil && len(text)-prompt < *d.MinNew || d.MinNew == nil && len(text) < d.MinLength {
		all = append(all, d.EOS...)
	}
	banEndOf := func(phrase []int) {
		if n := len(phrase) - 1; 0 <= n && n <= len(text) && slices.Equal(phrase[:n], text[len(text)-n:]) {
			all = append(all, phrase[n])
		}
	}
	for _, word := range d.BadWords {
		if len(word) != 1 || !slices.Contains(d.EOS, word[0]) { // or the text could never end
			banEndOf(word)
		}
	}
	for i := 0; d.NoRepeat > 0 && i <= len(text)-d.NoRepeat; i++ {
		banEndOf(text[i : i+d.NoRepeat])
	}
	return all
}
